// What a test can do to the stand-in, beyond HIP's API. It needs none of HIP's types.
#pragma once

#pragma GCC visibility push(default)
namespace lkv::executor {

// Work runs within the call that submits it, except on a busy stream. That holds it, in order, until the stream is no
// longer busy or something waits for it, as hipStreamSynchronize and hipFree do.
void set_busy(void* stream, bool busy);

int live_allocations();  // from hipMalloc

}  // namespace lkv::executor
#pragma GCC visibility pop
