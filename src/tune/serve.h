#pragma once

namespace fusee::tune {

/// The whole life of a worker process, whose standard input is the tuner's socket. It ends with the tuner's thread.
[[noreturn]] void serve();

}  // namespace fusee::tune
