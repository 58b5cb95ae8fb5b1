#include "backend/cpu/codegen.h"

#include <llvm-c/Analysis.h>
#include <llvm-c/Core.h>
#include <llvm-c/ErrorHandling.h>
#include <llvm-c/Support.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>

#include <algorithm>
#include <mutex>

#include "backend/cpu/linker.h"
#include "backend/cpu/llvm_ir.h"
#include "core/error.h"
#include "core/parallel_jobs.h"
#include "runtime/cpu/processor.h"

namespace fusee::cpu {
namespace {

/// The kernels are vectorised and tiled already. These passes only turn variables into registers and hoist index math.
constexpr const char* optimisations = "function(mem2reg,early-cse,simplifycfg<no-speculate-blocks>,loop-mssa(licm))";
/// Setting up a module takes a few milliseconds, which fewer instructions than this do not repay.
constexpr size_t instructions_per_module = 1500;
/// LLVM cannot be interrupted within a module. One of so many instructions takes about a tenth of a second.
constexpr size_t largest_module = 4000;
constexpr int most_threads = 8;

template <class T>
auto owned(T* pointer, void (*dispose)(T*)) {
  return std::unique_ptr<T, void (*)(T*)>(pointer, dispose);
}

void initialize_llvm() {
  LLVMInitializeX86TargetInfo();
  LLVMInitializeX86Target();
  LLVMInitializeX86TargetMC();
  LLVMInitializeX86AsmPrinter();
  LLVMInitializeAArch64TargetInfo();
  LLVMInitializeAArch64Target();
  LLVMInitializeAArch64TargetMC();
  LLVMInitializeAArch64AsmPrinter();
  // Strength reduction is slow, and gives the tiles a pointer for every load. This LLVM is ours alone, and so are its
  // flags.
  const char* const flags[] = {"fusee", "-disable-lsr"};
  LLVMParseCommandLineOptions(std::size(flags), flags, nullptr);
  LLVMInstallFatalErrorHandler([](const char* reason) { fail("LLVM failed: {}", reason); });
}

void check(LLVMBool failed, char*& message) {
  const auto text = owned(std::exchange(message, nullptr), LLVMDisposeMessage);
  if (failed != 0) fail("LLVM refused a kernel: {}", text.get());
}

std::string compile_object(const std::vector<const kernel::Function*>& functions, const InstructionSet& set) {
  char* message = nullptr;
  LLVMTargetRef target = nullptr;
  check(LLVMGetTargetFromTriple(set.triple, &target, &message), message);
  const auto machine = owned(LLVMCreateTargetMachine(target, set.triple, set.processor, set.features,
                                                     LLVMCodeGenLevelLess, LLVMRelocPIC, LLVMCodeModelSmall),
                             LLVMDisposeTargetMachine);
  const auto context = owned(LLVMContextCreate(), LLVMContextDispose);
  LLVMContextSetDiscardValueNames(context.get(), 1);
  LLVMModuleRef module = LLVMModuleCreateWithNameInContext("fusee", context.get());
  LLVMSetTarget(module, set.triple);
  LLVMSetModuleDataLayout(module, owned(LLVMCreateTargetDataLayout(machine.get()), LLVMDisposeTargetData).get());
  for (const kernel::Function* function : functions) add_to_module(*function, module);
  check(LLVMVerifyModule(module, LLVMReturnStatusAction, &message), message);

  const auto options = owned(LLVMCreatePassBuilderOptions(), LLVMDisposePassBuilderOptions);
  if (LLVMErrorRef error = LLVMRunPasses(module, optimisations, machine.get(), options.get()))
    fail("LLVM's passes failed: {}", owned(LLVMGetErrorMessage(error), LLVMDisposeErrorMessage).get());
  LLVMMemoryBufferRef object = nullptr;
  check(LLVMTargetMachineEmitToMemoryBuffer(machine.get(), module, LLVMObjectFile, &message, &object), message);
  const auto buffer = owned(object, LLVMDisposeMemoryBuffer);
  return {LLVMGetBufferStart(object), LLVMGetBufferSize(object)};
}

/// Modules of about equal size, the same number for each thread.
std::vector<std::vector<const kernel::Function*>> deal_out(std::span<const kernel::Function> functions,
                                                           size_t threads) {
  std::vector<const kernel::Function*> by_size;
  size_t total = 0;
  for (const kernel::Function& function : functions) total += by_size.emplace_back(&function)->body.size();
  std::ranges::stable_sort(by_size, std::greater(),
                           [](const kernel::Function* function) { return function->body.size(); });
  const size_t rounds = total / (threads * largest_module) + 1;
  std::vector<size_t> loads(std::min({total / instructions_per_module + 1, functions.size(), rounds * threads}));
  std::vector<std::vector<const kernel::Function*>> shares(loads.size());
  for (const kernel::Function* function : by_size) {
    const auto lightest = std::ranges::min_element(loads);
    *lightest += function->body.size();
    shares[lightest - loads.begin()].push_back(function);
  }
  return shares;
}

}  // namespace

Code generate_code(std::span<const kernel::Function> functions, const InstructionSet& set) {
  const size_t threads = std::min(usable_processors(), most_threads);
  const auto shares = deal_out(functions, threads);
  std::vector<std::string> objects(shares.size());
  run_jobs(shares.size(), threads, [&](size_t share) {
    static std::once_flag initialized;
    std::call_once(initialized, initialize_llvm);
    objects[share] = compile_object(shares[share], set);
  });
  std::vector<std::string> names;
  for (const kernel::Function& function : functions) names.push_back(function.name);
  return link(objects, names);
}

}  // namespace fusee::cpu
