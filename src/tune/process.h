#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace fusee::tune {

/// A child whose standard input is a socket. It has a process group of its own, which Ctrl-C does not reach, and which
/// is killed when this goes.
class Process {
 public:
  explicit Process(const std::vector<std::string>& command);
  Process(const Process&) = delete;
  ~Process();

  int socket() const { return socket_; }

 private:
  pid_t id_ = 0;
  int socket_ = -1;
};

}  // namespace fusee::tune
