// An uninitialized array that avoids a heap allocation when it is short.
#pragma once

#include <cstddef>
#include <memory>

template <class T, size_t InlineCapacity>
class SmallBuffer {
  public:
    explicit SmallBuffer(size_t size) : heap_storage_(size > InlineCapacity ? new T[size] : nullptr) {}

    T* data() { return heap_storage_ ? heap_storage_.get() : inline_storage_; }

  private:
    T inline_storage_[InlineCapacity];
    std::unique_ptr<T[]> heap_storage_;
};
