#include "tune/serve.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <csignal>

#include "runtime/cpu/processor.h"
#include "tune/messages.h"
#include "tune/rig.h"

namespace fusee::tune {
namespace {

constexpr auto wait_for_ever = [](short events) {
  pollfd socket{STDIN_FILENO, events, 0};
  return poll(&socket, 1, -1) > 0 || errno == EINTR;
};

Message answer(const Message& question, std::unique_ptr<Rig>& rig) {
  if (question.contains("threads")) {
    const auto kind = static_cast<DeviceKind>(question.at("kind").get<int>());
    rig.reset();
    rig = std::make_unique<Rig>(kind == DeviceKind::cpu ? nullptr : &open_device(kind, question.at("index")),
                                question.at("threads"));
  } else if (question.contains("request")) {
    rig->load(question.at("number"), request_in(question.at("request")));
  } else {
    return {{"seconds", rig->time(question.at("number"), question.at("calls"))}};
  }
  return Message::object();
}

}  // namespace

void serve() {
  // If the tuner died before this, it has sent no candidate: it first waits for an answer.
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  const rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  claim_matrix_unit();
  std::unique_ptr<Rig> rig;
  while (const std::optional<Message> question = receive_message(STDIN_FILENO, wait_for_ever)) {
    Message reply;
    try {
      reply = answer(*question, rig);
    } catch (const std::exception& error) {
      reply = {{"error", error.what()}};
    }
    if (!send_message(STDIN_FILENO, reply, wait_for_ever)) break;
  }
  _exit(0);
}

}  // namespace fusee::tune
