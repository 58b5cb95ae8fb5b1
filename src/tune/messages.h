// What the tuner and its worker say to each other, over a stream socket.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "core/function_ref.h"
#include "tune/request.h"

namespace fusee::tune {

using Message = nlohmann::json;

/// Waits until the socket is ready for these events of `poll`. It gives up by returning false.
using Waiter = FunctionRef<bool(short events)>;

/// Both fail if the other end has gone, or the waiter gives up.
bool send_message(int socket, const Message& message, Waiter wait);
std::optional<Message> receive_message(int socket, Waiter wait);

Message message_of(const Request& request);
Request request_in(const Message& message);

}  // namespace fusee::tune
