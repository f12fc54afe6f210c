// Asynchronous copies into shared memory, and the ring of stages that producers hand to consumers.
#pragma once

#include "common.cuh"

namespace minimoe {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The block's dynamic shared memory, from a 1,024-byte boundary: launch with that much to spare.
__device__ inline uint32_t aligned_shared() {
  extern __shared__ uint4 dynamic_shared[];
  return (shared_address(dynamic_shared) + 1023) & ~1023u;
}

// An address in the dynamic shared memory, as a pointer.
template <class T>
__device__ T* shared_pointer(uint32_t address) {
  extern __shared__ uint4 dynamic_shared[];
  return reinterpret_cast<T*>(reinterpret_cast<char*>(dynamic_shared) + (address - shared_address(dynamic_shared)));
}

__device__ inline void store16(uint32_t at, const uint4& v) {
  asm volatile("st.shared.v4.u32 [%0], {%1,%2,%3,%4};" ::"r"(at), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

// An L2 policy. Weights that are read once leave first, and so do not push out what is read again.
__device__ inline uint64_t l2_policy(bool read_once) {
  uint64_t policy;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// Loads from a shared address, and from global memory that is read once.
__device__ inline uint4 load16(uint32_t at) {
  uint4 v;
  asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "r"(at));
  return v;
}

__device__ inline uint32_t load4(uint32_t at) {
  uint32_t v;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(at));
  return v;
}

__device__ inline uint4 load16(const uint8_t* at) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(at), "l"(l2_policy(true)));
  return v;
}

__device__ inline uint32_t load4(const uint8_t* at) {
  uint32_t v;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.u32 %0, [%1], %2;" : "=r"(v) : "l"(at), "l"(l2_policy(true)));
  return v;
}

// Copies 16 bytes, or writes zeros and reads nothing if not `valid`.
__device__ inline void copy_async(uint32_t to, const void* from, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
}

// The same under an L2 policy. ptxas 13.0 emits an illegal instruction if it can split `to` into a lane's part and
// a uniform one, so derive `to` from an `opaque` address alone.
__device__ inline uint32_t opaque(uint32_t address) { return __shfl_sync(kAllLanes, address, lane_id()); }

__device__ inline void copy_async(uint32_t to, const void* from, bool valid, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0), "l"(policy)
               : "memory");
}

// The same, or nothing at all if not `wanted`, with no branch.
__device__ inline void copy_async_if(bool wanted, uint32_t to, const void* from, bool valid) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(to),
               "l"(from), "r"(valid ? 16 : 0), "r"(int(wanted))
               : "memory");
}

// Has TMA, Hopper's copy engine, store shared memory, and returns once that has been read.
__device__ inline void store_bulk(void* to, uint32_t from, int bytes) {
#if MINIMOE_HOPPER
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(to), "r"(from),
               "r"(bytes), "l"(l2_policy(true))
               : "memory");
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
#endif
}

// Before wgmma or TMA reads what cp.async wrote, and before TMA overwrites what a load may still be reading.
__device__ inline void fence_async_reads() {
#if MINIMOE_HOPPER
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most `Pending` of this thread's committed groups are in flight.
template <int Pending>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// A barrier for `threads` threads of the block; id 0 is __syncthreads'.
__device__ inline void sync_threads(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Moves registers from the producer warpgroup to the consumers, on Hopper.
template <int Registers>
__device__ void set_registers() {
#if MINIMOE_HOPPER
  if constexpr (Registers <= 64) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
  }
#endif
}

#if MINIMOE_HOPPER
// True in one lane of the warp. Unlike a test of the lane, it tells the compiler that only one runs.
__device__ inline bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}
#endif

// A thread's place in a ring of stages. Each stage has a "full" and an "empty" barrier. A producer
// calls acquire, copies, publish, advance; a consumer calls wait, reads, release, advance.
template <int Stages>
struct Ring {
  struct Barriers {
    uint64_t full[Stages], empty[Stages];

    // By one thread, before a __syncthreads. Each producer and each consumer thread arrives once a stage.
    __device__ void init(int producers, int consumers) {
      for (int i = 0; i < Stages; ++i) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(full + i)), "r"(producers));
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(empty + i)), "r"(consumers));
      }
#if MINIMOE_HOPPER
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    }
  };

  uint32_t barriers;
  int stage = 0;
  uint32_t lap = 0;

  __device__ explicit Ring(Barriers& shared) : barriers(shared_address(&shared)) {}

  __device__ uint32_t full() const { return barriers + 8 * stage; }
  __device__ uint32_t empty() const { return barriers + 8 * (Stages + stage); }

  __device__ void advance() {
    if (++stage == Stages) stage = 0, lap ^= 1;
  }

  __device__ void acquire() const { wait_for_phase(empty(), lap ^ 1); }

  // Arrives once this thread's copies so far have landed.
  __device__ void publish() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full()) : "memory");
  }

  __device__ void wait() const { wait_for_phase(full(), lap); }

  __device__ void release() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(empty()) : "memory"); }

  // A whole warp adds `bytes` to this stage, before its `publish_copied`. On Hopper TMA moves them.
  __device__ void copy_by_warp(uint32_t to, const uint8_t* from, int bytes, uint64_t policy) const {
#if MINIMOE_HOPPER
    if (elect_one()) {
      asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(full()), "r"(bytes) : "memory");
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], "
          "%4;" ::"r"(to),
          "l"(from), "r"(bytes), "r"(full()), "l"(policy)
          : "memory");
    }
#else
    for (int at = lane_id() * 16; at < bytes; at += 512) copy_async(to + at, from + at);
#endif
  }

  // On Hopper, `publish` arrives by another route than the count of bytes does, and could overtake it.
  __device__ void publish_copied() const {
    if constexpr (kHopper) {
      asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(full()) : "memory");
    } else {
      publish();
    }
  }

 private:
  __device__ static void wait_for_phase(uint32_t barrier, uint32_t parity) {
    asm volatile(
        "{ .reg .pred done; AGAIN:\n"
#if MINIMOE_HOPPER
        "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#else
        "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
#endif
        "@!done bra AGAIN; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
  }
};

}  // namespace minimoe
