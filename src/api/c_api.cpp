#include "api/calls.h"
#include "api/dlpack_tensors.h"
#include "core/version.h"
#include "model/arguments.h"
#include "model/session.h"

using namespace fusee;

struct FuseeOptions : ModelOptions {};

struct FuseeSession : Session {
  using Session::Session;
};

namespace {

thread_local std::string last_error;

std::vector<TensorView> types_of(const std::vector<Port>& ports) {
  std::vector<TensorView> types;
  for (const Port& port : ports) {
    TensorView& type = types.emplace_back(TensorView{.dtype = port.type.dtype});
    for (const Sym& size : port.type.sizes) type.sizes.push_back(size.is_constant() ? size.constant() : -1);
  }
  return types;
}

void describe(const std::vector<Port>& ports, const std::vector<TensorView>& types, size_t index, const char** name,
              DLTensor* type) {
  require<Misuse>(index < ports.size(), "the index {} is not below the count, {}.", index, ports.size());
  if (name != nullptr) *name = ports[index].name.c_str();
  if (type != nullptr) *type = to_dlpack(types[index]);
}

}  // namespace

FuseeStatus fusee::attempt(const char* function, std::initializer_list<const void*> needed, FunctionRef<void()> work) {
  try {
    for (const void* pointer : needed) require<Misuse>(pointer != nullptr, "{} was given a null pointer.", function);
    work();
    return FUSEE_OK;
  } catch (const std::exception&) {
    Outcome outcome = current_failure();
    last_error = std::move(outcome.message);
    return outcome.status;
  }
}

const char* fusee_last_error() { return last_error.c_str(); }
const char* fusee_version() { return version; }

FuseeStatus fusee_options_create(FuseeOptions** options) {
  return attempt(__func__, {options}, [&] { *options = new FuseeOptions; });
}

void fusee_options_free(FuseeOptions* options) { delete options; }

FuseeStatus fusee_options_set_target(FuseeOptions* options, const char* target) {
  return attempt(__func__, {options, target}, [&] { options->target = target; });
}

FuseeStatus fusee_options_add_kernel(FuseeOptions* options, const char* name, FuseeKernel* kernel) {
  return attempt(__func__, {options, name}, [&] { options->kernels.add(name, kernel); });
}

FuseeStatus fusee_options_add_plugin(FuseeOptions* options, const char* path) {
  return attempt(__func__, {options, path}, [&] { options->kernels.add_plugin(path); });
}

FuseeStatus fusee_options_set_share(FuseeOptions* options, int share) {
  return attempt(__func__, {options}, [&] { options->share = share != 0; });
}

FuseeStatus fusee_model_load(const char* path, const FuseeOptions* options, FuseeModel** model) {
  return attempt(__func__, {path, model}, [&] {
    *model = nullptr;
    const auto loaded = std::make_shared<const Model>(path, options != nullptr ? *options : FuseeOptions());
    *model = new FuseeModel{loaded, types_of(loaded->interface().inputs), types_of(loaded->interface().outputs)};
  });
}

void fusee_model_free(FuseeModel* model) { delete model; }
const char* fusee_model_target(const FuseeModel* model) {
  return model != nullptr ? model->model->target().c_str() : "";
}

const char* fusee_model_attachment(const FuseeModel* model, const char* name, size_t* size) {
  if (model == nullptr || name == nullptr || size == nullptr) return nullptr;
  const auto& all = model->model->attachments().bytes;
  const auto found = all.find(name);
  const std::string_view bytes = found != all.end() ? found->second : std::string_view();
  *size = bytes.size();
  return bytes.data();
}

size_t fusee_model_input_count(const FuseeModel* model) { return model != nullptr ? model->inputs.size() : 0; }
size_t fusee_model_output_count(const FuseeModel* model) { return model != nullptr ? model->outputs.size() : 0; }

FuseeStatus fusee_model_input(const FuseeModel* model, size_t index, const char** name, DLTensor* type) {
  return attempt(__func__, {model},
                 [&] { describe(model->model->interface().inputs, model->inputs, index, name, type); });
}

FuseeStatus fusee_model_output(const FuseeModel* model, size_t index, const char** name, DLTensor* type) {
  return attempt(__func__, {model},
                 [&] { describe(model->model->interface().outputs, model->outputs, index, name, type); });
}

FuseeStatus fusee_session_create(const FuseeModel* model, FuseeSession** session) {
  return attempt(__func__, {model, session}, [&] {
    *session = nullptr;
    *session = new FuseeSession(model->model);
  });
}

void fusee_session_free(FuseeSession* session) { delete session; }

FuseeStatus fusee_session_set_threads(FuseeSession* session, int threads) {
  return attempt(__func__, {session}, [&] { session->set_threads(threads); });
}

int fusee_session_threads(const FuseeSession* session) { return session != nullptr ? session->threads() : 0; }

FuseeStatus fusee_session_set_input(FuseeSession* session, const char* name, const DLTensor* tensor) {
  return attempt(__func__, {session, name, tensor}, [&] { session->set_input(name, from_dlpack(*tensor, name)); });
}

FuseeStatus fusee_session_run(FuseeSession* session) {
  return attempt(__func__, {session}, [&] { session->run(); });
}

void fusee_session_cancel(FuseeSession* session) {
  if (session != nullptr) session->cancel();
}

FuseeStatus fusee_session_output(const FuseeSession* session, const char* name, DLTensor* tensor) {
  return attempt(__func__, {session, name, tensor}, [&] {
    const size_t position = position_of(session->model().interface().outputs, name, "output");
    require<Misuse>(session->outputs().has_value(), "there are no outputs until fusee_session_run has succeeded.");
    *tensor = to_dlpack(session->outputs()->at(position));
  });
}

FuseeStatus fusee_session_reset(FuseeSession* session) {
  return attempt(__func__, {session}, [&] { session->state() = session->model().new_state(); });
}
