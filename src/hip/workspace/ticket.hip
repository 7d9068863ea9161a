// It starts only once the stream's earlier kernels have ended.
#include "hip/workspace/ticket.hpp"

namespace lkv::hip {

LKV_KERNEL(1) lkv_serve_ticket(const Ticket ticket) {
  __atomic_store_n(ticket.served, ticket.number, __ATOMIC_RELAXED);
}

}  // namespace lkv::hip
