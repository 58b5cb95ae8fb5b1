#include "backend/cpu/linker.h"

#include <elf.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "core/error.h"

namespace fusee::cpu {
namespace {

/// An object file that LLVM has just written, and so one that is trusted.
struct Object {
  std::string_view bytes;
  Elf64_Ehdr header{};
  std::vector<Elf64_Shdr> sections;
  std::vector<Elf64_Sym> symbols;
  const char* names = nullptr;
  /// Where each section went in the code.
  std::vector<size_t> placed;

  explicit Object(std::string_view file) : bytes(file), header(read<Elf64_Ehdr>(0, sizeof header)[0]) {
    sections = read<Elf64_Shdr>(header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr));
    const Elf64_Shdr& table = *std::ranges::find(sections, SHT_SYMTAB, &Elf64_Shdr::sh_type);
    symbols = read<Elf64_Sym>(table.sh_offset, table.sh_size);
    names = &bytes[sections[table.sh_link].sh_offset];
  }

  template <class T>
  std::vector<T> read(size_t offset, size_t size) const {
    std::vector<T> items(size / sizeof(T));
    if (size != 0) std::memcpy(items.data(), &bytes[offset], size);
    return items;
  }

  size_t offset_of(const Elf64_Sym& symbol) const { return placed[symbol.st_shndx] + symbol.st_value; }
};

class Linker {
 public:
  Code link(const std::vector<std::string>& files, const std::vector<std::string>& functions) {
    std::vector<Object> objects(files.begin(), files.end());
    for (Object& object : objects) place(object);
    for (const Object& object : objects) relocate(object);
    for (const std::string& name : functions) code_.functions.push_back(defined_.at(name));
    return std::move(code_);
  }

 private:
  size_t append(std::span<const std::byte> bytes, size_t alignment) {
    const size_t offset = (code_.bytes.size() + alignment - 1) / alignment * alignment;
    code_.bytes.resize(offset);
    code_.bytes.insert(code_.bytes.end(), bytes.begin(), bytes.end());
    return offset;
  }

  void place(Object& object) {
    constexpr size_t cache_line = 64;
    for (const Elf64_Shdr& section : object.sections) {
      const size_t size = (section.sh_flags & SHF_ALLOC) != 0 ? section.sh_size : 0;
      object.placed.push_back(
          append(object.read<std::byte>(section.sh_offset, size), std::max<size_t>(section.sh_addralign, cache_line)));
    }
    for (const Elf64_Sym& symbol : object.symbols)
      if (const char* name = object.names + symbol.st_name;
          ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && symbol.st_shndx != SHN_UNDEF)
        defined_[name] = {name, object.offset_of(symbol), symbol.st_size};
  }

  /// An import is reached through a jump to the address that the loader writes behind it.
  size_t function_offset(const std::string& name, int machine) {
    const auto [entry, is_import] = defined_.try_emplace(name);
    if (is_import) {
      constexpr uint32_t x86_stub[] = {0x000225ff, 0xcccc0000, 0, 0};      // jmp *2(%rip)
      constexpr uint32_t aarch64_stub[] = {0x58000050, 0xd61f0200, 0, 0};  // ldr x16, 8; br x16
      entry->second.offset = append(std::as_bytes(std::span(machine == EM_X86_64 ? x86_stub : aarch64_stub)), 16);
      code_.imports.push_back({name, entry->second.offset + 8, 8});
    }
    return entry->second.offset;
  }

  static uint32_t patched(uint32_t word, uint32_t kind, int64_t target, int64_t place) {
    const auto low_bits = [&](int scale) { return word | static_cast<uint32_t>((target & 0xfff) >> scale) << 10; };
    const auto pages = static_cast<uint32_t>((target >> 12) - (place >> 12));
    switch (kind) {
      case R_X86_64_PC32:
      case R_X86_64_PLT32:
        return static_cast<uint32_t>(target - place);
      case R_AARCH64_CALL26:
      case R_AARCH64_JUMP26:
        return word | (static_cast<uint32_t>((target - place) >> 2) & 0x3ffffff);
      case R_AARCH64_ADR_PREL_PG_HI21:
        return word | (pages & 3) << 29 | ((pages >> 2) & 0x7ffff) << 5;
      case R_AARCH64_ADD_ABS_LO12_NC:
      case R_AARCH64_LDST8_ABS_LO12_NC:
        return low_bits(0);
      case R_AARCH64_LDST16_ABS_LO12_NC:
        return low_bits(1);
      case R_AARCH64_LDST32_ABS_LO12_NC:
        return low_bits(2);
      case R_AARCH64_LDST64_ABS_LO12_NC:
        return low_bits(3);
      case R_AARCH64_LDST128_ABS_LO12_NC:
        return low_bits(4);
      default:
        fail("generated code has a relocation of the unknown kind {}", kind);
    }
  }

  void relocate(const Object& object) {
    for (const Elf64_Shdr& section : object.sections) {
      if (section.sh_type != SHT_RELA || (object.sections[section.sh_info].sh_flags & SHF_ALLOC) == 0) continue;
      for (const Elf64_Rela& relocation : object.read<Elf64_Rela>(section.sh_offset, section.sh_size)) {
        const Elf64_Sym& symbol = object.symbols[ELF64_R_SYM(relocation.r_info)];
        const size_t target = symbol.st_shndx == SHN_UNDEF
                                  ? function_offset(object.names + symbol.st_name, object.header.e_machine)
                                  : object.offset_of(symbol);
        const size_t place = object.placed[section.sh_info] + relocation.r_offset;
        uint32_t word = 0;
        std::memcpy(&word, &code_.bytes[place], sizeof word);
        word = patched(word, ELF64_R_TYPE(relocation.r_info), static_cast<int64_t>(target) + relocation.r_addend,
                       static_cast<int64_t>(place));
        std::memcpy(&code_.bytes[place], &word, sizeof word);
      }
    }
  }

  Code code_;
  std::map<std::string, Code::Symbol> defined_;
};

}  // namespace

Code link(const std::vector<std::string>& objects, const std::vector<std::string>& functions) {
  return Linker().link(objects, functions);
}

}  // namespace fusee::cpu
