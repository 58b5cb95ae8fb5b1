// Fourier transforms in a thread's scratch memory, of one signal in each lane. Element `j` is two vectors: its real
// parts and then its imaginary parts. No instruction moves anything between lanes.
#pragma once

#include "kernel/cpu/emitter.h"

namespace fusee::kernel {

struct Signals {
  /// Where they are, and as much room again. The steps below may swap the two.
  Buffer current;
  Buffer spare;
  /// In complex elements.
  Sym length;
  bool inverse = false;
  /// Pairs of parts: all powers of the root of unity, for this direction, whose order is `length * table_step`.
  Buffer table;
  int table_step = 1;
};

/// Stockham's algorithm, which needs no reordering. A length that varies is factored when the kernel runs.
void transform(Emitter& out, Signals& signals);

/// Takes the elements as a row-major matrix of a small `height`, and transforms each column.
void transform_columns(Emitter& out, Signals& signals, int height);

/// Turns the transform of a real signal's even and odd samples into the `length + 1` frequencies of the signal itself.
/// For the inverse direction it does the reverse, before the transform.
void untangle(Emitter& out, const Signals& signals);

/// Completes a real signal's spectrum from its first `length / 2 + 1` frequencies.
void mirror(Emitter& out, const Signals& signals);

}  // namespace fusee::kernel
