#include "tune/messages.h"

#include <poll.h>
#include <sys/socket.h>

#include "format/encoding.h"

namespace fusee::tune {
namespace {

/// A candidate that writes out of bounds can make a worker say anything.
constexpr uint64_t longest_message = uint64_t{1} << 30;

bool transfer(int socket, void* data, size_t size, short direction, Waiter wait) {
  for (auto* next = static_cast<char*>(data); size > 0;) {
    const ssize_t moved = direction == POLLOUT ? send(socket, next, size, MSG_DONTWAIT | MSG_NOSIGNAL)
                                               : recv(socket, next, size, MSG_DONTWAIT);
    if (moved == 0 || (moved < 0 && (errno != EAGAIN || !wait(direction)))) return false;
    next += std::max<ssize_t>(moved, 0);
    size -= std::max<ssize_t>(moved, 0);
  }
  return true;
}

Message message_of(const Program& program) {
  const std::string bytes = encode(program);
  return Message::binary({bytes.begin(), bytes.end()});
}

Program program_in(const Message& message) {
  return decode_program({reinterpret_cast<const char*>(message.get_binary().data()), message.get_binary().size()});
}

}  // namespace

bool send_message(int socket, const Message& message, Waiter wait) {
  std::vector<uint8_t> bytes = Message::to_msgpack(message);
  uint64_t size = bytes.size();
  return transfer(socket, &size, sizeof size, POLLOUT, wait) && transfer(socket, bytes.data(), size, POLLOUT, wait);
}

std::optional<Message> receive_message(int socket, Waiter wait) {
  uint64_t size = 0;
  if (!transfer(socket, &size, sizeof size, POLLIN, wait) || size > longest_message) return std::nullopt;
  std::vector<uint8_t> bytes(size);
  if (!transfer(socket, bytes.data(), size, POLLIN, wait)) return std::nullopt;
  Message message = Message::from_msgpack(bytes, true, false);
  if (!message.is_object()) return std::nullopt;
  return std::make_optional<Message>(std::move(message));
}

Message message_of(const Request& request) {
  Message recipes = Message::array();
  for (const Program& recipe : request.recipes) recipes.push_back(message_of(recipe));
  return {{"program", message_of(request.program)},
          {"sizes", request.sizes},
          {"recipes", recipes},
          {"weights", request.weights},
          {"cold_bytes", request.cold_bytes},
          {"has_indices", request.has_indices}};
}

Request request_in(const Message& message) {
  Request request{program_in(message.at("program")), message.at("sizes"),      {}, message.at("weights"),
                  message.at("cold_bytes"),          message.at("has_indices")};
  for (const Message& recipe : message.at("recipes")) request.recipes.push_back(program_in(recipe));
  return request;
}

}  // namespace fusee::tune
