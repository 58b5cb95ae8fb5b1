#pragma once

#include <span>

#include "kernel/ir/ir.h"

namespace fusee::simulator {

/// One lane of one thread's value. Integers are extended to 64 bits by their type, and real numbers are their bits.
using Word = uint64_t;

/// The word whose lowest bits are these.
Word word_of_bits(DType dtype, uint64_t bits);
Word word_of_real(DType dtype, double value);
double real_of(DType dtype, Word word);

/// Computes one lane of an instruction that needs nothing but its operands, for all threads. `from` is the first
/// operand's type.
void compute(const kernel::Instruction& instruction, DType from, std::span<const Word* const> operands,
             std::span<Word> result);

}  // namespace fusee::simulator
