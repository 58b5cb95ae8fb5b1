#include <algorithm>

#include "api/calls.h"
#include "model/generator.h"

using namespace fusee;

struct FuseeEngine {
  std::shared_ptr<Generator> generator;
};

struct FuseeSettings {
  std::vector<generate::NamedSetting> named;
  FuseeTokenMask* mask = nullptr;
  void* mask_data = nullptr;
};

struct FuseeRequest {
  std::shared_ptr<Generator> generator;
  std::shared_ptr<generate::Engine::Request> request;
  size_t next = 0;
  /// Once they were asked for.
  std::vector<generate::SearchResult> results;
};

namespace {

generate::Tokens allowed_by(FuseeTokenMask* mask, void* data, const generate::Tokens& sequence, size_t vocabulary) {
  std::vector<uint8_t> is_allowed(vocabulary, 1);
  mask(data, sequence.data(), sequence.size(), is_allowed.data(), vocabulary);
  return generate::tokens_in_mask(is_allowed);
}

}  // namespace

FuseeStatus fusee_engine_create(const FuseeModel* model, int threads, size_t cache_bytes, FuseeEngine** engine) {
  return attempt(__func__, {model, engine}, [&] {
    *engine = nullptr;
    generate::EngineLimits limits;
    if (cache_bytes > 0) limits = {static_cast<int64_t>(std::min<size_t>(cache_bytes, INT64_MAX)), false};
    *engine = new FuseeEngine{std::make_shared<Generator>(model->model, threads, limits)};
  });
}

void fusee_engine_free(FuseeEngine* engine) { delete engine; }

FuseeStatus fusee_settings_create(FuseeSettings** settings) {
  return attempt(__func__, {settings}, [&] { *settings = new FuseeSettings; });
}

void fusee_settings_free(FuseeSettings* settings) { delete settings; }

FuseeStatus fusee_settings_set(FuseeSettings* settings, const char* name, const double* values, size_t count) {
  return attempt(__func__, {settings, name, count > 0 ? static_cast<const void*>(values) : name}, [&] {
    const generate::NamedSetting setting{name, {values, values + count}};
    generate::settings_from({&setting, 1});
    std::erase_if(settings->named, [&](const generate::NamedSetting& old) { return old.name == name; });
    settings->named.push_back(setting);
  });
}

FuseeStatus fusee_settings_set_mask(FuseeSettings* settings, FuseeTokenMask* mask, void* data) {
  return attempt(__func__, {settings}, [&] {
    settings->mask = mask;
    settings->mask_data = data;
  });
}

FuseeStatus fusee_engine_submit(FuseeEngine* engine, const int64_t* tokens, size_t count, const FuseeSettings* settings,
                                FuseeRequest** request) {
  return attempt(__func__, {engine, request, count > 0 ? static_cast<const void*>(tokens) : engine}, [&] {
    *request = nullptr;
    const FuseeSettings given = settings != nullptr ? *settings : FuseeSettings();
    Generator& generator = *engine->generator;
    generate::Job job = generator.job_for({tokens, tokens + count}, given.named);
    if (given.mask != nullptr)
      job.rules.hooks.allowed_tokens =
          [mask = given.mask, data = given.mask_data, vocabulary = generator.logit_count()](
              size_t, const generate::Tokens& sequence) { return allowed_by(mask, data, sequence, vocabulary); };
    *request = new FuseeRequest{engine->generator, generator.engine().submit(std::move(job))};
  });
}

FuseeStatus fusee_request_next(FuseeRequest* request, int64_t* token) {
  return attempt(__func__, {request, token}, [&] {
    *token = FUSEE_END;
    *token = request->generator->engine().token(*request->request, request->next).value_or(FUSEE_END);
    request->next += *token != FUSEE_END ? 1 : 0;
  });
}

FuseeStatus fusee_request_reply(FuseeRequest* request, size_t index, FuseeReply* reply) {
  return attempt(__func__, {request, reply}, [&] {
    if (request->results.empty()) request->results = request->generator->engine().results(*request->request);
    require<Misuse>(index < request->results.size(), "the index {} is not below the number of replies, {}.", index,
                    request->results.size());
    const generate::SearchResult& result = request->results[index];
    *reply = {result.added().data(), result.length,
              result.log_probabilities.empty() ? nullptr : result.log_probabilities.data()};
  });
}

void fusee_request_cancel(FuseeRequest* request) {
  if (request != nullptr) request->generator->engine().cancel(*request->request);
}

void fusee_request_free(FuseeRequest* request) {
  if (request == nullptr) return;
  // Once this returns, its mask is never called again.
  request->generator->engine().abandon(*request->request);
  delete request;
}
