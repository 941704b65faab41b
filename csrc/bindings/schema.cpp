// Checks what msgpack unpacked against a message's field types, and turns its tuples into the named ones.
#include "bindings.h"

namespace psrt {
namespace {

class Schema {
 public:
  // A plain tuple has one part for all its items, a named tuple one for each field, and anything else none.
  Schema(nb::type_object type, std::vector<Schema> parts, bool optional)
      : type_(std::move(type)), parts_(std::move(parts)), optional_(optional) {
    const bool is_tuple = PyType_IsSubtype(this->type(), &PyTuple_Type);
    if (this->type() == &PyTuple_Type ? parts_.size() != 1 : !is_tuple && !parts_.empty())
      throw std::invalid_argument("the parts do not suit the type");
    given_as_ = is_tuple ? &PyTuple_Type : this->type();
  }

  nb::object read(nb::handle value) const {
    if (optional_ && value.is_none()) return nb::none();
    if (Py_TYPE(value.ptr()) != given_as_)
      throw nb::type_error((std::string("expected ") + given_as_->tp_name + " but got " + Py_TYPE(value.ptr())->tp_name).c_str());
    if (given_as_ != &PyTuple_Type) return nb::borrow(value);
    const bool named = type() != &PyTuple_Type;
    const size_t count = PyTuple_GET_SIZE(value.ptr());
    if (named && count != parts_.size())
      throw std::invalid_argument("expected " + std::to_string(parts_.size()) + " fields but got " + std::to_string(count));
    const nb::object items = nb::steal(PyTuple_New(count));
    if (!items) throw nb::python_error();
    for (size_t i = 0; i < count; ++i)
      PyTuple_SET_ITEM(items.ptr(), i, parts_[named ? i : 0].read(PyTuple_GET_ITEM(value.ptr(), i)).release().ptr());
    if (!named) return items;
    const nb::object record = nb::steal(PyTuple_Type.tp_new(type(), nb::make_tuple(items).ptr(), nullptr));
    if (!record) throw nb::python_error();
    return record;
  }

 private:
  PyTypeObject* type() const { return reinterpret_cast<PyTypeObject*>(type_.ptr()); }

  nb::type_object type_;
  std::vector<Schema> parts_;
  bool optional_;
  PyTypeObject* given_as_;
};

}  // namespace

void bind_schema(nb::module_& module) {
  nb::class_<Schema>(module, "Schema")
      .def(nb::init<nb::type_object, std::vector<Schema>, bool>(), "kind"_a, "parts"_a, "optional"_a)
      .def("read", &Schema::read, "value"_a.none());
}

}  // namespace psrt
