// What the engine knows of a model. A step has the form of a padded batch in transformers: its rows are aligned at
// their ends, and a mask hides the padding. But the cache is not part of the batch: tables name its slots.
#pragma once

#include <functional>

#include "generate/tokens.h"

namespace fusee::generate {

/// The slot that holds zeros, and the one that takes what nobody will read.
inline constexpr int32_t blank_slot = 0;
inline constexpr int32_t discarded_slot = 1;

/// The layers that keep the same kind of thing share a pool, and so their slots' numbers.
struct PoolTraits {
  enum class Kind : uint8_t {
    keys,    ///< A slot has one token's keys and values.
    state,   ///< A slot has the recurrent or convolutional state after some token.
    source,  ///< A slot has the keys and values of one of the encoder's positions.
  };

  Kind kind = Kind::keys;
  int64_t slot_bytes = 0;
  /// A query sees so many keys, with its own. 0 is all.
  int64_t window = 0;
};

/// Some kinds of RoPE choose their frequencies by the *reach*: the highest position in the batch, plus 1.
struct RopeTraits {
  /// Up to this reach the frequencies are the same. 0 if they always are.
  int64_t limit = 0;
  /// Whether each reach past the limit has its own.
  bool is_dynamic = false;
  /// The length at which the model reads the whole sequence again, or 0.
  int64_t rereads_at = 0;
};

struct ModelTraits {
  /// The tokens that it can read.
  int64_t vocabulary = 0;
  /// The most positions, or 0 if it does not say.
  int64_t context = 0;
  /// A pool for the source comes last.
  std::vector<PoolTraits> pools;
  RopeTraits rope;
  /// Whether left padding changes nothing. If it does, only rows of one length share a step.
  bool ignores_padding = true;
  /// Whether the queries have to be the last keys. Otherwise unused keys may follow them.
  bool ends_with_queries = false;
  /// The most keys that a step may have, or 0.
  int64_t most_keys = 0;
  /// A prompt is read in chunks of so many tokens.
  int64_t chunk = 512;
};

struct StepSizes {
  int64_t rows = 0;
  /// The new tokens of each row, and all columns of its tables.
  int64_t length = 0;
  int64_t keys = 0;
  /// The encoder's positions, or 0.
  int64_t sources = 0;
  /// Whether its one row is embeddings.
  bool is_embedded = false;

  auto operator<=>(const StepSizes&) const = default;
};

/// A step whose arguments and results stay where they are. `pools` leaves out that of the source.
struct BoundStep {
  std::function<void()> run;
  /// The column of the first new token, and the reach.
  int64_t* numbers = nullptr;
  /// [2 + pools, rows, length]: tokens, positions, and the slots to write. A state is that after the last token.
  int64_t* tokens = nullptr;
  /// [1 + pools, rows, keys]: the mask, and the slots to read. A state's is in the first column.
  int64_t* tables = nullptr;
  /// [rows, sources]: slots, which are blank for padding.
  int64_t* sources = nullptr;
  /// [rows, vocabulary], for each row's last token.
  Scores logits;
};

/// One thread at a time calls it.
class Model {
 public:
  virtual ~Model() = default;

  /// Gives a pool so many slots, and keeps what it holds. Steps that were bound before cannot be run any more.
  virtual void resize(size_t pool, int64_t slots) = 0;
  /// Each layer writes its slots before it reads any, so a row may attend to another row's new tokens.
  virtual BoundStep bind(const StepSizes& sizes) = 0;
};

}  // namespace fusee::generate
