// Each pass checks, allocates and launches, or gives None. Python then says what is wrong, or runs the definition.
#include "rowwise.hpp"

#include <array>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

#include "devices.hpp"
#include "tensors.hpp"

namespace anyattn::python {
namespace {

constexpr size_t kOperation = 0, kNorm = 1, kEps = 2, kDType = 3, kPairs = 4, kWeightOffset = 5, kActivation = 6,
                 kGate = 7, kGroups = 8;
constexpr std::array kModulationOperands{&anyattn_rowwise::x,      &anyattn_rowwise::y,    &anyattn_rowwise::gate,
                                         &anyattn_rowwise::weight, &anyattn_rowwise::bias, &anyattn_rowwise::scale,
                                         &anyattn_rowwise::shift};

void require(bool condition) {
  if (!condition) throw std::invalid_argument("the call is not for the kernels");
}

bool is_true(nb::handle answer) { return answer.is(Py_True); }

bool equals(nb::handle text, const char* name) {
  return name == nullptr ? text.is_none()
                         : PyUnicode_Check(text.ptr()) && PyUnicode_CompareWithASCIIString(text.ptr(), name) == 0;
}

/// A null name stands for None.
int32_t index_of(nb::handle text, std::initializer_list<const char*> names) {
  const auto* found = std::ranges::find_if(names, [&](const char* name) { return equals(text, name); });
  require(found != names.end());
  return int32_t(found - names.begin());
}

double number(nb::handle value) {
  require(PyFloat_Check(value.ptr()));
  return PyFloat_AsDouble(value.ptr());
}

size_t rank_of(nb::handle tensor) { return nb::cast<size_t>(field<"ndim">(tensor)); }

anyattn_tensor narrowed(anyattn_tensor view, int axis, int64_t first, int64_t size) {
  const int64_t bytes = first * view.strides[axis] * (view.dtype == ANYATTN_FLOAT32 ? 4 : 2);
  if (view.data != nullptr) view.data = static_cast<char*>(view.data) + bytes;
  view.shape[axis] = size;
  return view;
}

/// Whether these are CUDA tensors, and nothing but autograd watches them.
bool are_usual(const nb::tuple& tensors) {
  for (const nb::handle tensor : tensors) {
    if (tensor.is_none()) continue;
    if (!tensor.type().is(torch.tensor_type) && !tensor.type().is(torch.parameter_type)) return false;
    if (!is_true(field<"is_cuda">(tensor))) return false;
  }
  return torch.serves_cuda && PyObject_IsTrue(torch.has_dispatch_modes().ptr()) == 0 &&
         !is_true(torch.are_transforms_active()) && nb::cast<int>(torch.dual_level()) < 0 &&
         !is_true(torch.is_jit_tracing());
}

/// One forward, or with `wanted` one backward. With an architecture it only compiles, and tensors may be anywhere.
class Pass {
 public:
  Pass(const nb::tuple& options, const nb::tuple& tensors, nb::handle wanted, int32_t architecture)
      : options_(options), tensors_(tensors), wanted_(wanted), architecture_(architecture), reader_(architecture == 0) {
    call_.backward = wanted.is_none() ? 0 : 1;
    call_.eps = number(options[kEps]);
    if (equals(options[kOperation], "norm_rope")) {
      norm_rope();
    } else if (equals(options[kOperation], "activate")) {
      activate();
    } else if (equals(options[kOperation], "group_norm")) {
      group_norm();
    } else {
      modulate();
    }
  }

  nb::list results;
  std::string report;

 private:
  void norm_rope() {
    second_axis_ = 2;
    call_.operation = ANYATTN_NORM_ROPE;
    call_.norm = std::array{ANYATTN_NO_NORM, ANYATTN_RMS_NORM,
                            ANYATTN_TOKEN_RMS_NORM}[index_of(options_[kNorm], {nullptr, "head", "token"})];
    call_.halves = index_of(options_[kPairs], {"adjacent", "halves"});
    call_.weight_offset = number(options_[kWeightOffset]);
    const size_t parts = tensors_.size() / 4;
    std::vector<anyattn_tensor> xs(parts);
    int64_t tokens = 0;
    for (size_t part = 0; part < parts; ++part) tokens += (xs[part] = read(4 * part, 4)).shape[2];
    const int64_t heads = xs[0].shape[1], channels = xs[0].shape[3];
    const int64_t shape[] = {xs[0].shape[0], tokens, heads, channels};
    const anyattn_tensor whole = call_.backward != 0 ? read(4 * parts, 4) : make(0, shape, nb::none());
    require(whole.shape[2] == tokens);

    for (size_t first = 0, token = 0; first < 4 * parts; first += 4) {
      const anyattn_tensor& x = call_.x.value = xs[first / 4];
      require(x.dtype != ANYATTN_ABSENT);
      const auto in_heads = [&](anyattn_tensor weight) {
        if (weight.dtype == ANYATTN_ABSENT) return weight;
        const size_t rank = rank_of(tensors_[first + 1]);
        require(rank == 1 || (rank == 2 && weight.shape[1] == heads && weight.shape[3] == channels));
        if (weight.shape[3] == heads * channels && heads != 1) {
          weight.shape[1] = heads;
          weight.shape[3] = channels;
          weight.strides[1] = channels * weight.strides[3];
        }
        return weight;
      };
      call_.weight.value = in_heads(read(first + 1, 1));
      call_.cos.value = read_table(first + 2);
      call_.sin.value = read_table(first + 3);
      (call_.backward != 0 ? call_.output.gradient : call_.output.value) =
          narrowed(whole, 2, int64_t(token), x.shape[2]);
      token += x.shape[2];
      if (call_.backward != 0) {
        call_.x.gradient = gradient(first, first);
        call_.weight.gradient = in_heads(gradient(first + 1, first + 1));
        results.append(nb::none());
        results.append(nb::none());
        if (!is_wanted(first) && !is_wanted(first + 1)) continue;
      }
      run(first, x);
    }
  }

  void modulate() {
    call_.operation = ANYATTN_MODULATE;
    call_.norm = index_of(options_[kNorm], {nullptr, "layer", "rms"});
    const size_t like = call_.backward != 0 && tensors_[0].is_none() ? 7 : 0;
    const anyattn_tensor x = read(like, 1);
    require(x.dtype != ANYATTN_ABSENT);
    const size_t rank = rank_of(tensors_[like]);
    require(rank <= 3);
    if (like == 0) call_.x.value = x;
    for (size_t index = 1; index < kModulationOperands.size(); ++index) {
      if (tensors_[index].is_none()) continue;
      require(index == 1 ? rank_of(tensors_[index]) == rank : rank_of(tensors_[index]) <= rank);
      anyattn_tensor& value = (call_.*kModulationOperands[index]).value = read(index, 0);
      if (index > 1 && value.shape[3] == 1) {
        value.shape[3] = x.shape[3];
        value.strides[3] = 0;
      }
    }
    if (call_.backward != 0) {
      call_.sum = {call_.x.value, read(7, 1)};
      call_.output.gradient = read(8, 1);
      for (size_t index = 0; index < kModulationOperands.size(); ++index) {
        (call_.*kModulationOperands[index]).gradient =
            index == 1 ? gradient(1, like, options_[kDType]) : gradient(index, index);
      }
    } else {
      const int64_t sizes[] = {x.shape[0], x.shape[2], x.shape[3]};
      const auto shape = std::span(sizes).last(rank);
      const nb::handle dtype = options_[kDType];
      require(dtype.is_none() || dtype.type().is(torch.int32.type()));
      if (!tensors_[1].is_none()) {
        call_.sum.value = make(0, shape, nb::none());
      } else if (equals(options_[kOperation], "add_modulate")) {
        results.append(tensors_[0]);
      }
      if (!equals(options_[kOperation], "gated_add")) call_.output.value = make(0, shape, dtype);
    }
    run(like, x);
  }

  void activate() {
    call_.operation = ANYATTN_ACTIVATE;
    const anyattn_tensor x = read(0, 1), behind = read(1, 1);
    const int32_t gate = index_of(options_[kGate], {nullptr, "first", "second"});
    const int32_t activation = 1 + index_of(options_[kActivation], {"gelu", "gelu_tanh", "silu"});
    require(x.dtype != ANYATTN_ABSENT && (gate == 0 || x.shape[3] % 2 == 0));
    const size_t rank = rank_of(tensors_[0]);
    require(rank <= 3);
    const int64_t width = gate == 0 ? x.shape[3] : x.shape[3] / 2;
    const auto halve = [&](const anyattn_tensor& both, anyattn_tensor anyattn_operand::*part) {
      call_.x.*part = narrowed(both, 3, gate == 2 ? width : 0, width);
      if (gate != 0) call_.y.*part = narrowed(both, 3, gate == 2 ? 0 : width, width);
    };
    if (call_.backward != 0) {
      call_.output.gradient = read(2, 1);
      halve(gradient(0, 0), &anyattn_operand::gradient);
      results.append(nb::none());
    } else {
      const int64_t sizes[] = {x.shape[0], x.shape[2], behind.shape[3] + width};
      const anyattn_tensor whole = make(0, std::span(sizes).last(rank), nb::none());
      if (behind.dtype != ANYATTN_ABSENT) {
        require(behind.dtype == x.dtype && rank_of(tensors_[1]) == rank);
        call_.x.value = behind;
        call_.output.value = narrowed(whole, 3, 0, behind.shape[3]);
        run(0, x);
      }
      call_.output.value = narrowed(whole, 3, behind.shape[3], width);
    }
    call_.activation = activation;
    halve(x, &anyattn_operand::value);
    run(0, x);
  }

  void group_norm() {
    second_axis_ = 1;
    call_.operation = ANYATTN_GROUP_NORM;
    call_.activation = index_of(options_[kActivation], {nullptr, "gelu", "gelu_tanh", "silu"});
    int64_t groups = 0;
    require(PyLong_CheckExact(options_[kGroups].ptr()) && nb::try_cast(options_[kGroups], groups) && groups > 0);
    const anyattn_tensor x = read(0, 3);
    require(x.dtype != ANYATTN_ABSENT);
    const size_t rank = rank_of(tensors_[0]);
    // To (batch, groups, planes, positions), from a tensor that has `tail` axes after its channels.
    const auto in_groups = [&](anyattn_tensor view, size_t tail) {
      if (view.dtype == ANYATTN_ABSENT) return view;
      const anyattn_tensor given = view;
      const size_t axis = 3 - tail;
      require(given.shape[axis] % groups == 0 &&
              (tail < 2 || given.shape[2] == 1 || given.strides[2] == given.shape[3] * given.strides[3]));
      const int64_t planes = given.shape[axis] / groups;
      const int64_t positions = tail == 0 ? 1 : given.shape[3] * (tail == 2 ? given.shape[2] : 1);
      std::ranges::copy(std::array{given.shape[axis - 1], groups, planes, positions}, view.shape);
      std::ranges::copy(
          std::array{given.strides[axis - 1], planes * given.strides[axis], given.strides[axis], given.strides[3]},
          view.strides);
      return view;
    };
    constexpr std::array kOperands{&anyattn_rowwise::x, &anyattn_rowwise::y, &anyattn_rowwise::weight,
                                   &anyattn_rowwise::bias};
    for (size_t index = 0; index < kOperands.size(); ++index) {
      require(index == 0 || tensors_[index].is_none() || rank_of(tensors_[index]) == (index == 1 ? 2 : 1));
      const size_t tail = index == 0 ? rank - 2 : 0;
      (call_.*kOperands[index]).value = in_groups(index == 0 ? x : read(index, 1), tail);
      if (call_.backward != 0) (call_.*kOperands[index]).gradient = in_groups(gradient(index, index), tail);
    }
    if (call_.backward != 0) {
      call_.output.gradient = in_groups(read(4, 3), rank - 2);
    } else {
      call_.output.value = in_groups(make(0, std::span(x.shape).last(rank), nb::none()), rank - 2);
    }
    run(0, x);
  }

  /// From (batch, tokens, heads, channels), or (batch, tokens, channels), to the C ABI's order.
  anyattn_tensor reordered(anyattn_tensor view) const {
    std::swap(view.shape[1], view.shape[second_axis_]);
    std::swap(view.strides[1], view.strides[second_axis_]);
    return view;
  }

  anyattn_tensor read(size_t index, int fewest_axes) {
    if (tensors_[index].is_none()) return {};
    return reordered(reader_.read("a tensor", tensors_[index], fewest_axes));
  }

  anyattn_tensor read_table(size_t index) {
    const nb::handle table = tensors_[index];
    require(table.is_none() || !is_true(field<"requires_grad">(table)) || !is_true(torch.is_grad_enabled()));
    return read(index, 1);
  }

  /// The next result, on the device of tensor `like`, and by default in its dtype.
  anyattn_tensor make(size_t like, std::span<const int64_t> shape, nb::handle dtype) {
    const Result result(new_empty(tensors_[like], shape, dtype));
    results.append(result.tensor);
    return reordered(result.view);
  }

  bool is_wanted(size_t index) const { return is_true(PyTuple_GetItem(wanted_.ptr(), Py_ssize_t(index))); }

  anyattn_tensor gradient(size_t index, size_t like, nb::handle dtype = nb::none()) {
    if (!is_wanted(index)) {
      results.append(nb::none());
      return {};
    }
    const auto sizes = nb::borrow<nb::tuple>(field<"shape">(tensors_[like]));
    int64_t shape[4];
    require(sizes.size() <= 4);
    for (size_t axis = 0; axis < sizes.size(); ++axis) shape[axis] = nb::cast<int64_t>(sizes[axis]);
    return make(like, std::span(shape, sizes.size()), dtype);
  }

  void run(size_t like, const anyattn_tensor& view) {
    torch.locate_nvrtc();
    if (architecture_ != 0) {
      const char* text = nullptr;
      check(without_gil(anyattn_rowwise_compile, &call_, architecture_, &text));
      report += text;
      return;
    }
    const anyattn_status status = Launch(tensors_[like], view).run(anyattn_rowwise_run, call_);
    require(status != ANYATTN_INVALID_ARGUMENT && status != ANYATTN_UNSUPPORTED);
    check(status);
  }

  const nb::tuple &options_, &tensors_;
  nb::handle wanted_;
  int32_t architecture_;
  TensorReader reader_;
  int second_axis_ = 0;  // of torch's four, the one that is the C ABI's second
  anyattn_rowwise call_{.size = sizeof(anyattn_rowwise)};
};

nb::object run_pass(const nb::tuple& options, const nb::tuple& tensors, nb::handle wanted) try {
  if (!are_usual(tensors)) return nb::none();
  return nb::tuple(Pass(options, tensors, wanted, 0).results);
} catch (const std::invalid_argument&) {
  return nb::none();
}

nb::object forward(const nb::tuple& options, const nb::tuple& tensors) {
  return run_pass(options, tensors, nb::none());
}

nb::object backward(const nb::tuple& options, const nb::tuple& tensors, const nb::tuple& wanted) {
  for (size_t index = wanted.size(); index < tensors.size(); ++index) {
    if (!tensors[index].is_none() && !has_memory(tensors[index])) return nb::none();
  }
  return is_true(torch.is_grad_enabled()) ? nb::none() : run_pass(options, tensors, wanted);
}

nb::str compile(const nb::tuple& options, const nb::tuple& tensors, nb::handle wanted, int32_t architecture) {
  return nb::str(Pass(options, tensors, wanted, architecture).report.c_str());
}

}  // namespace

void define_rowwise(nb::module_& module) {
  const nb::arg given;
  module.def("rowwise_forward", forward);
  module.def("rowwise_backward", backward);
  module.def("rowwise_compile", compile, given, given, nb::arg().none(), given);
}

}  // namespace anyattn::python
