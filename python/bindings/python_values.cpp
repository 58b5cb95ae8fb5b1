#include "python_values.h"

#include <nanobind/stl/string.h>

#include "dispatch/complex_tensors.h"

namespace nb = nanobind;

namespace fusee::python {

Value from_python(nb::handle object) {
  if (nb::isinstance<Tensor>(object)) return nb::cast<const Tensor&>(object);
  if (object.is_none()) return {};
  if (nb::isinstance<nb::bool_>(object)) return object.is(nb::bool_(true));
  if (int64_t integer = 0; nb::isinstance<nb::int_>(object) && nb::try_cast(object, integer)) return integer;
  if (nb::isinstance<nb::float_>(object)) return nb::cast<double>(object);
  if (PyComplex_Check(object.ptr()))
    return complex_number(PyComplex_RealAsDouble(object.ptr()), PyComplex_ImagAsDouble(object.ptr()));
  if (nb::isinstance<nb::str>(object)) return nb::cast<std::string>(object);
  if (nb::isinstance<Sym>(object)) return nb::cast<const Sym&>(object);
  if (nb::isinstance<nb::list>(object)) {
    Value::List items;
    for (const nb::handle item : nb::borrow<nb::list>(object)) items.push_back(from_python(item));
    return items;
  }
  if (DType dtype{}; nb::try_cast(object, dtype, false)) return dtype;
  fail<Unsupported>("the argument {} has no counterpart in a graph", nb::repr(object).c_str());
}

}  // namespace fusee::python
