// What tch lacks: a custom node of autograd, the current stream, and a few facts about tensors.
//
// No exception leaves these functions, and no panic enters them. Both sides return a message
// instead, or null for success. It stays valid until the thread's next call.
#include <ATen/DeviceAccelerator.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/custom_function.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// shim.rs declares the same types.
extern "C" {

struct Tensors {
  at::Tensor* const* items;
  size_t count;
};

struct Callbacks {
  void* state;
  // Fills `gradients` with a new tensor or null for each input. If the pass cannot run, it is
  // called all the same, with the `obstacle`, so that it can tell the other ranks.
  const char* (*differentiate)(void* state, const char* obstacle, Tensors kept, Tensors upstream,
                               at::Tensor** gradients);
  void (*drop)(void* state);
};

struct Memory {
  const void* address;
  // To the end of the storage.
  size_t bytes;
};
}

namespace ringattn {

template <typename Body>
const char* message_of(Body body) noexcept {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  } catch (...) {
    message = "an unknown C++ exception";
  }
  return message.c_str();
}

variable_list list_of(Tensors tensors) {
  variable_list list;
  for (const at::Tensor* tensor : std::span(tensors.items, tensors.count)) list.push_back(*tensor);
  return list;
}

std::vector<at::Tensor*> pointers_to(variable_list& list) {
  std::vector<at::Tensor*> pointers;
  for (at::Tensor& tensor : list) pointers.push_back(&tensor);
  return pointers;
}

// Owns the Rust side of a node.
struct Owner : torch::CustomClassHolder {
  Owner(Callbacks callbacks, size_t inputs) : callbacks(callbacks), inputs(inputs) {}
  ~Owner() override { callbacks.drop(callbacks.state); }

  const Callbacks callbacks;
  const size_t inputs;
};

// An op that has already run forward.
struct Done {
  c10::intrusive_ptr<Owner> owner;
  variable_list outputs;
  variable_list kept;
};

struct Op : torch::autograd::Function<Op> {
  static variable_list forward(AutogradContext* context, at::TensorList, const Done& done) {
    context->saved_data["owner"] = c10::IValue::make_capsule(done.owner);
    context->save_for_backward(done.kept);
    context->set_materialize_grads(false);
    return done.outputs;
  }

  static variable_list backward(AutogradContext* context, variable_list upstream) {
    const auto& owner = static_cast<const Owner&>(*context->saved_data["owner"].toCapsule());
    // Some of libtorch's derivatives give zeros that have no memory.
    for (at::Tensor& gradient : upstream) {
      if (gradient.defined() && gradient._is_zerotensor()) gradient.reset();
    }
    variable_list kept;
    const char* obstacle = message_of([&] {
      TORCH_CHECK(!at::GradMode::is_enabled(), "ringattn's ops have no second derivative");
      kept = context->get_saved_variables();
    });

    auto kept_pointers = pointers_to(kept), upstream_pointers = pointers_to(upstream);
    std::vector<at::Tensor*> made(owner.inputs);
    const char* failure = owner.callbacks.differentiate(
        owner.callbacks.state, obstacle, {kept_pointers.data(), kept.size()},
        {upstream_pointers.data(), upstream.size()}, made.data());
    TORCH_CHECK(failure == nullptr, failure);

    // One for each argument of `forward`, of which the last is no tensor.
    variable_list gradients(owner.inputs + 1);
    for (size_t input = 0; input < owner.inputs; ++input) {
      if (std::unique_ptr<at::Tensor> gradient{made[input]}) gradients[input] = *gradient;
    }
    return gradients;
  }
};

}  // namespace ringattn

using ringattn::message_of;

extern "C" {

// Makes `outputs` depend on `inputs` through a new node, which takes over `callbacks`.
const char* ringattn_record(Callbacks callbacks, Tensors inputs, Tensors outputs, Tensors kept) {
  return message_of([&] {
    const ringattn::Done done{c10::make_intrusive<ringattn::Owner>(callbacks, inputs.count),
                              ringattn::list_of(outputs), ringattn::list_of(kept)};
    const variable_list arguments = ringattn::list_of(inputs);
    const variable_list recorded = ringattn::Op::apply(at::TensorList(arguments), done);
    for (size_t index = 0; index < outputs.count; ++index) *outputs.items[index] = recorded[index];
  });
}

void ringattn_differentiate_on_this_thread() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

// Its message says what the tensor has instead of plain memory.
const char* ringattn_memory(const at::Tensor* tensor, Memory* memory) {
  return message_of([&] {
    TORCH_CHECK(tensor->defined(), "no value");
    TORCH_CHECK(tensor->is_cpu() || tensor->is_cuda(), "its memory on ", tensor->device());
    TORCH_CHECK(tensor->layout() == at::kStrided, "the layout ", tensor->layout());
    TORCH_CHECK(!tensor->is_nested(), "a nested layout");
    TORCH_CHECK(!tensor->is_neg(), "a pending negation");
    const size_t start = tensor->storage_offset() * tensor->itemsize();
    *memory = {tensor->const_data_ptr(), std::max(tensor->storage().nbytes(), start) - start};
  });
}

const char* ringattn_set_gradient(const at::Tensor* parameter, const at::Tensor* gradient) {
  return message_of([&] { parameter->mutable_grad() = *gradient; });
}

const char* ringattn_current_stream(int ordinal, void** stream) {
  return message_of([&] { *stream = at::accelerator::getCurrentStream(ordinal).native_handle(); });
}
}
