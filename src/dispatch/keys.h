#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>
#include <string_view>

namespace fusee {

/// In order of priority. No call carries `composite`: a kernel registered for it fills an operator's empty slots.
/// Only a call with a complex tensor or dtype among its arguments carries `complex`.
enum class Key : uint8_t { python, functionalize, complex, trace, meta, cuda, opencl, cpu, composite };

inline constexpr size_t key_count = static_cast<size_t>(Key::composite) + 1;

/// Those for which users register kernels.
inline constexpr Key call_keys[] = {Key::python, Key::functionalize, Key::trace, Key::meta,
                                    Key::cuda,   Key::opencl,        Key::cpu};

std::string_view name_of(Key key);

/// Backends give values. The keys above them wrap a call and pass it on.
constexpr bool is_backend(Key key) { return key >= Key::trace && key < Key::composite; }
constexpr bool is_device(Key key) { return key > Key::meta && key < Key::composite; }

class KeySet {
 public:
  constexpr KeySet() = default;
  constexpr KeySet(std::initializer_list<Key> keys) {
    for (Key key : keys) bits_ |= bit(key);
  }

  constexpr bool empty() const { return bits_ == 0; }
  constexpr bool has(Key key) const { return (bits_ & bit(key)) != 0; }
  constexpr Key highest() const { return static_cast<Key>(std::countr_zero(bits_)); }
  /// Those of lower priority than `key`.
  constexpr KeySet below(Key key) const { return from_bits(bits_ & ~(2 * bit(key) - 1)); }

  friend constexpr KeySet operator|(KeySet a, KeySet b) { return from_bits(a.bits_ | b.bits_); }
  friend constexpr KeySet operator-(KeySet a, KeySet b) { return from_bits(a.bits_ & ~b.bits_); }
  bool operator==(const KeySet&) const = default;

 private:
  static constexpr unsigned bit(Key key) { return 1U << static_cast<unsigned>(key); }
  static constexpr KeySet from_bits(unsigned bits) {
    KeySet keys;
    keys.bits_ = bits;
    return keys;
  }

  unsigned bits_ = 0;
};

/// What this thread adds to, and then removes from, the keys of every call's arguments.
struct LocalKeys {
  KeySet included;
  KeySet excluded;
};

const LocalKeys& local_keys();

/// Widens this thread's included and excluded sets while it lives.
class KeyScope {
 public:
  explicit KeyScope(LocalKeys more);
  ~KeyScope();
  KeyScope(const KeyScope&) = delete;
  KeyScope& operator=(const KeyScope&) = delete;

 private:
  LocalKeys outer_;
};

}  // namespace fusee
