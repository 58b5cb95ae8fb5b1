#include "api/status.h"

namespace fusee {

Outcome current_failure() {
  const auto outcome = [](FuseeStatus status, const std::exception& error) {
    return Outcome{status, fmt::format("fusee: {}", without_prefix(error.what()))};
  };
  try {
    throw;
  } catch (const Misuse& error) {
    return outcome(FUSEE_MISUSE, error);
  } catch (const BadFile& error) {
    return outcome(FUSEE_BAD_FILE, error);
  } catch (const Unsupported& error) {
    return outcome(FUSEE_UNSUPPORTED, error);
  } catch (const BadInput& error) {
    return outcome(FUSEE_BAD_INPUT, error);
  } catch (const Cancelled& error) {
    return outcome(FUSEE_CANCELLED, error);
  } catch (const std::bad_alloc&) {
    return {FUSEE_FAILED, "fusee: there is not enough memory."};
  } catch (const std::exception& error) {
    return outcome(FUSEE_FAILED, error);
  }
}

}  // namespace fusee
