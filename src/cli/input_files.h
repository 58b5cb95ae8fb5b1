#pragma once

#include "format/description.h"
#include "tensor_files/tensor_files.h"

namespace fusee::cli {

/// Takes apart the value of `--input`, which is a file or `name=file`. A file's own name may have an equals sign.
std::pair<std::string, std::string> name_and_file(const std::string& given);

NamedTensors read_inputs(const std::vector<std::string>& given, const std::vector<Port>& ports);

}  // namespace fusee::cli
