// The C interface of libfusee_runtime, which runs `.fusee` files. Later versions only add to it.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "dlpack/dlpack.h"
#include "fusee/kernel.h"

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/// The `fusee` command exits with the same numbers.
typedef enum FuseeStatus {
  FUSEE_OK = 0,
  /// Any other failure, such as an index out of range or a custom kernel's error.
  FUSEE_FAILED = 1,
  /// A null pointer, or calls in a wrong order.
  FUSEE_MISUSE = 2,
  /// The file is missing, damaged or of another kind.
  FUSEE_BAD_FILE = 3,
  /// The file is sound, but needs another machine, a later Fusee or a custom kernel.
  FUSEE_UNSUPPORTED = 4,
  /// An input is missing or unknown, or has a wrong dtype or size.
  FUSEE_BAD_INPUT = 5,
  /// `fusee_session_cancel` has ended the run.
  FUSEE_CANCELLED = 6,
} FuseeStatus;

/// What the last failed call on this thread had to say. It is valid until another one fails there.
const char* fusee_last_error(void);
const char* fusee_version(void);

/// How to load a model. Loading keeps no reference to it.
typedef struct FuseeOptions FuseeOptions;

FuseeStatus fusee_options_create(FuseeOptions** options);
void fusee_options_free(FuseeOptions* options);
/// One of the file's targets, or "cpu" or "cuda". By default, the best that fits.
FuseeStatus fusee_options_set_target(FuseeOptions* options, const char* target);
/// The kernel of a custom operator, such as "my::f" or "my::f.out".
FuseeStatus fusee_options_add_kernel(FuseeOptions* options, const char* name, FuseeKernel* kernel);
/// The kernels of a shared library that defines `fusee_kernels`.
FuseeStatus fusee_options_add_plugin(FuseeOptions* options, const char* path);
/// If `share` is not 0, the weights are mapped from the file, so that processes share them. The file must then not be
/// written while it is loaded; it may be replaced by a rename.
FuseeStatus fusee_options_set_share(FuseeOptions* options, int share);

/// Code and weights, which any number of threads may use at once.
typedef struct FuseeModel FuseeModel;

/// `options` may be null. By default the model is copied into memory, so later changes to the file do not affect it.
FuseeStatus fusee_model_load(const char* path, const FuseeOptions* options, FuseeModel** model);
/// Its sessions stay usable.
void fusee_model_free(FuseeModel* model);
/// The target that was chosen. Like the names and shapes below, it lives as long as the model.
const char* fusee_model_target(const FuseeModel* model);
/// The bytes of "tokenizer.json", "chat_template.jinja" or "task.json", without a final 0. Null if the file has none.
const char* fusee_model_attachment(const FuseeModel* model, const char* name, size_t* size);
size_t fusee_model_input_count(const FuseeModel* model);
size_t fusee_model_output_count(const FuseeModel* model);
/// Gives a name, and a tensor without data in which a size that varies is -1. Either pointer may be null.
FuseeStatus fusee_model_input(const FuseeModel* model, size_t index, const char** name, DLTensor* type);
FuseeStatus fusee_model_output(const FuseeModel* model, size_t index, const char** name, DLTensor* type);

/// Inputs, outputs and the buffers that the model writes, such as a cache. One thread at a time may use it.
typedef struct FuseeSession FuseeSession;

FuseeStatus fusee_session_create(const FuseeModel* model, FuseeSession** session);
void fusee_session_free(FuseeSession* session);
/// From 1 to 1024, or 0 for the default: the physical cores that the affinity and the container's quota allow.
FuseeStatus fusee_session_set_threads(FuseeSession* session, int threads);
int fusee_session_threads(const FuseeSession* session);
/// A tensor in the host's memory, with any strides. Its description is copied, but each later run reads its data where
/// it lies, and writes there if `forward` does. Bools have DLPack's code 6, and fp8 its codes 10 and 12.
FuseeStatus fusee_session_set_input(FuseeSession* session, const char* name, const DLTensor* tensor);
FuseeStatus fusee_session_run(FuseeSession* session);
/// Ends the run that is under way, if any, at its next task or iteration. Any thread or signal handler may call it.
/// What the model writes may be left half written.
void fusee_session_cancel(FuseeSession* session);
/// A row-major result. A size that depends on data may be 0. It belongs to the session, and lasts until the end of its
/// next run, so it can be an input to that.
FuseeStatus fusee_session_output(const FuseeSession* session, const char* name, DLTensor* tensor);
/// Gives the model's buffers the contents that they were exported with.
FuseeStatus fusee_session_reset(FuseeSession* session);

/// Generates tokens with a file from `fusee.export(model, path=..., task="generate")`. Any number of threads may use it
/// at once. It has no thread of its own: one that waits for a token makes the steps for all requests.
typedef struct FuseeEngine FuseeEngine;

/// `threads` is as for a session. `cache_bytes` bounds the keys and values. At 0 the budget is 1 GiB, which only a
/// request that alone needs more may pass.
FuseeStatus fusee_engine_create(const FuseeModel* model, int threads, size_t cache_bytes, FuseeEngine** engine);
/// Its requests stay usable.
void fusee_engine_free(FuseeEngine* engine);

/// What a request changes of the settings that the file was exported with. Submitting keeps no reference to it.
typedef struct FuseeSettings FuseeSettings;
/// Is given a sequence so far, with its prompt, and clears the entries of the tokens that may not follow. It runs on
/// the thread that makes the step, and must not wait for the engine.
typedef void FuseeTokenMask(void* data, const int64_t* tokens, size_t count, uint8_t* allowed, size_t vocabulary);

FuseeStatus fusee_settings_create(FuseeSettings** settings);
void fusee_settings_free(FuseeSettings* settings);
/// By transformers' names, such as "max_new_tokens", "do_sample" or "eos_token_id". Without values, the setting is off.
FuseeStatus fusee_settings_set(FuseeSettings* settings, const char* name, const double* values, size_t count);
/// `mask` may be null. `data` must last as long as the requests that get it.
FuseeStatus fusee_settings_set_mask(FuseeSettings* settings, FuseeTokenMask* mask, void* data);

/// One thread at a time may use it, but any may cancel it.
typedef struct FuseeRequest FuseeRequest;
/// The new tokens of one sequence. `log_probabilities` is null unless that setting is on.
typedef struct FuseeReply {
  const int64_t* tokens;
  size_t count;
  const float* log_probabilities;
} FuseeReply;

#define FUSEE_END (-1)

/// `settings` may be null.
FuseeStatus fusee_engine_submit(FuseeEngine* engine, const int64_t* tokens, size_t count, const FuseeSettings* settings,
                                FuseeRequest** request);
/// Waits for the first sequence's next token, which is FUSEE_END after the last.
FuseeStatus fusee_request_next(FuseeRequest* request, int64_t* token);
/// Waits for the request's end, and gives one of its "num_return_sequences". That lasts as long as the request.
FuseeStatus fusee_request_reply(FuseeRequest* request, size_t index, FuseeReply* reply);
/// The reply ends with the tokens that it has after the step that is under way.
void fusee_request_cancel(FuseeRequest* request);
/// Cancels it too.
void fusee_request_free(FuseeRequest* request);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
