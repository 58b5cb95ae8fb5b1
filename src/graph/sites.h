// The places where the compiler could have chosen otherwise, and what it is told to choose there.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace fusee {

struct Node;

/// Values by the names of their knobs. One that a knob does not offer is ignored, so any choices give a right program.
using Choices = std::map<std::string, std::string>;

struct Offer {
  std::string knob;
  /// The default, and then the others from the most promising on.
  std::vector<std::string> values;
};

/// A kernel or an operator, however many layers have it.
struct Site {
  Choices wanted;
  std::vector<Offer> offers;
  /// The first that has it, and the number of that kernel's note.
  const Node* node = nullptr;
  size_t note = 0;
  int uses = 0;
};

/// What a template asks for each choice, which is also how the tuner learns of it. Without a site, it gives defaults.
class Knobs {
 public:
  Knobs() = default;
  explicit Knobs(Site& site) : site_(&site) {}

  /// The position of the value to use.
  size_t pick(const std::string& knob, std::vector<std::string> values) const;
  /// `usual` comes from a model of the machine, so the others are ranked by how near they are to it.
  int64_t pick(const std::string& knob, int64_t usual, std::vector<int64_t> others) const;
  bool pick_switch(const std::string& knob, bool usual) const;

  bool has_site() const { return site_ != nullptr; }
  /// For a use to which a measurement of the site would not apply.
  void withdraw();

 private:
  Site* site_ = nullptr;
};

struct Sites {
  /// Gives the choices for a key. It may be null.
  std::function<Choices(const std::string&)> look_up;
  /// By the text of the site's graph.
  std::map<std::string, Site> visited;

  Knobs visit(const std::string& key, const Node* node, size_t note = 0);
};

}  // namespace fusee
