#include "generate/named_settings.h"

#include <algorithm>
#include <cmath>
#include <variant>

#include "core/error.h"
#include "core/join.h"

namespace fusee::generate {
namespace {

template <class... Types>
using MemberOf = std::variant<Types Settings::*...>;
using Member = MemberOf<bool, int64_t, std::optional<int64_t>, double, BeamRules::Stopping, Tokens, std::vector<Tokens>,
                        std::vector<std::pair<Tokens, double>>>;

#define FUSEE_SETTING(name) {#name, &Settings::name}
constexpr std::pair<std::string_view, Member> members[] = {FUSEE_SETTING(max_new_tokens),
                                                           FUSEE_SETTING(max_length),
                                                           FUSEE_SETTING(min_new_tokens),
                                                           FUSEE_SETTING(min_length),
                                                           FUSEE_SETTING(eos_token_id),
                                                           FUSEE_SETTING(pad_token_id),
                                                           FUSEE_SETTING(forced_bos_token_id),
                                                           FUSEE_SETTING(forced_eos_token_id),
                                                           FUSEE_SETTING(suppress_tokens),
                                                           FUSEE_SETTING(begin_suppress_tokens),
                                                           FUSEE_SETTING(bad_words_ids),
                                                           FUSEE_SETTING(sequence_bias),
                                                           FUSEE_SETTING(repetition_penalty),
                                                           FUSEE_SETTING(no_repeat_ngram_size),
                                                           FUSEE_SETTING(num_return_sequences),
                                                           FUSEE_SETTING(num_beams),
                                                           FUSEE_SETTING(length_penalty),
                                                           FUSEE_SETTING(early_stopping),
                                                           FUSEE_SETTING(do_sample),
                                                           FUSEE_SETTING(temperature),
                                                           FUSEE_SETTING(top_k),
                                                           FUSEE_SETTING(top_p),
                                                           FUSEE_SETTING(min_p),
                                                           FUSEE_SETTING(seed),
                                                           FUSEE_SETTING(prompt_lookup_num_tokens),
                                                           FUSEE_SETTING(share_prefixes),
                                                           FUSEE_SETTING(log_probabilities),
                                                           FUSEE_SETTING(alternatives)};
#undef FUSEE_SETTING

/// Reads the values of one setting from the first to the last.
class Reader {
 public:
  explicit Reader(const NamedSetting& setting) : setting_(setting) {}

  template <class Type>
  void read_all(Type& member) {
    member = {};
    read(member);
    check(is_done());
  }

 private:
  bool is_done() const { return next_ == setting_.values.size(); }
  void check(bool holds) const {
    if (!holds)
      fail<BadInput>("fusee: {} cannot be {}.", setting_.name,
                     join(setting_.values, [](double value) { return fmt::format("{}", value); }));
  }

  void read(double& number) {
    check(!is_done());
    number = setting_.values[next_++];
  }
  void read(int64_t& integer) {
    double number = 0;
    read(number);
    check(number == std::trunc(number) && !std::isinf(number));
    integer = static_cast<int64_t>(std::clamp(number, -0x1p62, 0x1p62));
  }
  int64_t integer() {
    int64_t value = 0;
    read(value);
    return value;
  }
  void read(bool& is_on) { is_on = integer() != 0; }
  void read(std::optional<int64_t>& optional) { optional = integer(); }
  void read(BeamRules::Stopping& stopping) {
    using enum BeamRules::Stopping;
    const int64_t number = integer();
    check(number >= 0 && number <= 2);
    stopping = number == 0 ? by_estimate : number == 1 ? when_full : never_early;
  }
  void read(Tokens& tokens) {
    while (!is_done()) tokens.push_back(integer());
  }
  Tokens word() {
    Tokens tokens;
    for (int64_t token = integer(); token != -1; token = integer()) tokens.push_back(token);
    return tokens;
  }
  void read(std::vector<Tokens>& words) {
    while (!is_done()) words.push_back(word());
  }
  void read(std::vector<std::pair<Tokens, double>>& biases) {
    while (!is_done()) read(biases.emplace_back(word(), 0).second);
  }

  const NamedSetting& setting_;
  size_t next_ = 0;
};

}  // namespace

Settings settings_from(std::span<const NamedSetting> named) {
  Settings settings;
  for (const NamedSetting& setting : named) {
    const auto* found = std::ranges::find(members, setting.name, &std::pair<std::string_view, Member>::first);
    require<BadInput>(found != std::end(members), "fusee: the engine has no setting '{}'.", setting.name);
    std::visit(
        [&](auto member) {
          if (setting.values.empty()) {
            settings.*member = Settings().*member;
          } else {
            Reader(setting).read_all(settings.*member);
          }
        },
        found->second);
  }
  return settings;
}

}  // namespace fusee::generate
