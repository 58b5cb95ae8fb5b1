#include "core/private_folder.h"

#include <sys/stat.h>

namespace fusee {

void make_private_folder(const std::string& path) {
  for (size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    mkdir(path.substr(0, end).c_str(), S_IRWXU);
  }
}

}  // namespace fusee
