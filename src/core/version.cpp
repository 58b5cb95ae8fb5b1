#include "core/version.h"

namespace fusee {

const char* const version = FUSEE_VERSION;

}  // namespace fusee
