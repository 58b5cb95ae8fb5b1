#pragma once

#include <string>

namespace fusee {

/// Makes the folder and its missing parents such that only their owner can enter them. Folders that exist keep their
/// permissions, which is how users share one. A failure shows when the folder is used.
void make_private_folder(const std::string& path);

}  // namespace fusee
