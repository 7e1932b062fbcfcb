#include "Kind.h"

#include <algorithm>
#include <cstdlib>
#include <span>
#include <string>

namespace nb = nanobind;

namespace meshattn::python {
namespace {

constexpr uint64_t kAlignment = 16;
/// Keywords nest far less, and a list may hold itself.
constexpr int kMaxDepth = 8;

/// They are never freed, as the interpreter may end first.
struct Names {
  static PyObject *of(const char *text) {
    return PyUnicode_InternFromString(text);
  }

  PyObject *dataPtr = of("data_ptr"), *device = of("device"),
           *dtype = of("dtype"), *isCpu = of("is_cpu"),
           *isNative = of("isnative"), *isNeg = of("is_neg"),
           *isNested = of("is_nested"), *number = of("num"),
           *requiresGrad = of("requires_grad"), *shape = of("shape"),
           *stride = of("stride");
};

std::span<PyObject *const> itemsOf(PyObject *sequence) {
  return {PySequence_Fast_ITEMS(sequence),
          static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence))};
}

/// Spells a value so that no other's spelling starts with it. Each method
/// returns false, perhaps with a Python error set, for what has no spelling.
class Speller {
public:
  Speller(const Names &names, nb::handle arrayType, nb::handle tensorTypes)
      : names(names), arrayType(arrayType), tensorTypes(tensorTypes) {
    text.reserve(1024);
  }

  bool spell(PyObject *x, int depth = 0) {
    // Python takes 1, 1.0 and True for one key, but the checks do not.
    auto *type = reinterpret_cast<PyObject *>(Py_TYPE(x));
    add(type);
    if (x == Py_None)
      return true;
    if (PyBool_Check(x) || PyLong_CheckExact(x))
      return addInteger(x);
    if (PyFloat_Check(x))
      return add(PyFloat_AS_DOUBLE(x));
    if (PyUnicode_CheckExact(x))
      return addString(x);
    if (type == arrayType.ptr())
      return addArray(x);
    if (std::ranges::count(itemsOf(tensorTypes.ptr()), type) > 0)
      return addTensor(x);
    if (depth == kMaxDepth)
      return false;
    if (PyTuple_CheckExact(x) || PyList_CheckExact(x)) {
      // To read a tensor may let another thread change a list.
      nb::object items = nb::steal(PySequence_Tuple(x));
      return items && add(PyTuple_GET_SIZE(items.ptr())) &&
             std::ranges::all_of(itemsOf(items.ptr()), [&](PyObject *item) {
               return spell(item, depth + 1);
             });
    }
    if (!PyDict_CheckExact(x))
      return false;
    add(PyDict_GET_SIZE(x));
    PyObject *key = nullptr, *value = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(x, &at, &key, &value);)
      if (nb::object held = nb::borrow(value); !PyUnicode_CheckExact(key) ||
                                               !addString(key) ||
                                               !spell(held.ptr(), depth + 1))
        return false;
    return true;
  }

  std::string text;

private:
  template <typename T>
  bool add(T value) {
    // NOLINTNEXTLINE(bugprone-sizeof-expression)
    text.append(reinterpret_cast<const char *>(&value), sizeof(T));
    return true;
  }

  bool addInteger(PyObject *x) {
    int64_t value = x ? PyLong_AsLongLong(x) : -1;
    return (value != -1 || !PyErr_Occurred()) && add(value);
  }

  bool addIntegers(const nb::object &tuple) {
    return tuple && PyTuple_Check(tuple.ptr()) &&
           add(PyTuple_GET_SIZE(tuple.ptr())) &&
           std::ranges::all_of(itemsOf(tuple.ptr()),
                               [&](PyObject *x) { return addInteger(x); });
  }

  bool addString(PyObject *x) {
    Py_ssize_t size = 0;
    const char *data = x ? PyUnicode_AsUTF8AndSize(x, &size) : nullptr;
    if (!data)
      return false;
    add(size);
    text.append(data, size);
    return true;
  }

  static nb::object get(nb::handle x, PyObject *name) {
    return nb::steal(PyObject_GetAttr(x.ptr(), name));
  }
  static nb::object call(nb::handle x, PyObject *name) {
    return nb::steal(PyObject_CallMethodNoArgs(x.ptr(), name));
  }

  /// Of its strides, only which are 0: the runtime takes any layout.
  bool addArray(PyObject *x) {
    nb::object dtype = get(x, names.dtype);
    Py_buffer view;
    if (!dtype || get(dtype, names.isNative).ptr() != Py_True ||
        !addInteger(get(dtype, names.number).ptr()) ||
        PyObject_GetBuffer(x, &view, PyBUF_STRIDED_RO) != 0)
      return false;
    add(view.ndim);
    for (int d = 0; d < view.ndim; ++d)
      add(view.strides[d] == 0 ? ~view.shape[d] : view.shape[d]);
    PyBuffer_Release(&view);
    return true;
  }

  /// One that is empty, or whose values are not simply in memory, has none.
  bool addTensor(PyObject *x) {
    if (get(x, names.isNested).ptr() != Py_False ||
        call(x, names.isNeg).ptr() != Py_False)
      return false;
    nb::object pointer = call(x, names.dataPtr);
    void *address = pointer ? PyLong_AsVoidPtr(pointer.ptr()) : nullptr;
    if (!address || !addIntegers(get(x, names.shape)) ||
        !addIntegers(call(x, names.stride)))
      return false;
    add(reinterpret_cast<uintptr_t>(address) % kAlignment == 0);
    // These are singletons.
    for (PyObject *name : {names.dtype, names.requiresGrad}) {
      nb::object value = get(x, name);
      if (!value)
        return false;
      add(value.ptr());
    }
    nb::object isCpu = get(x, names.isCpu);
    if (!isCpu || !add(isCpu.ptr()))
      return false;
    if (isCpu.ptr() == Py_True)
      return true;
    // A device's hash is its type and index, side by side.
    nb::object device = get(x, names.device);
    return device && add(PyObject_Hash(device.ptr()));
  }

  const Names &names;
  nb::handle arrayType, tensorTypes;
};

} // namespace

void bindKind(nb::module_ &module) {
  module.def(
      "kind_of",
      [names = Names()](nb::handle value, nb::handle arrayType,
                        const nb::tuple &tensorTypes) -> nb::object {
        Speller speller(names, arrayType, tensorTypes);
        if (speller.spell(value.ptr()))
          return nb::bytes(speller.text.data(), speller.text.size());
        if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
          throw nb::python_error();
        PyErr_Clear();
        return nb::none();
      },
      nb::arg().none(), nb::arg().none(), nb::arg());
  // `os.environ` passes on what is set in it, and is slow to find nothing.
  module.def("default_tuning", [] {
    const char *path = std::getenv("MESHATTN_TUNING");
    return nb::bytes(path ? path : "");
  });
}

} // namespace meshattn::python
