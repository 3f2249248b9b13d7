//! Keeps the resident memory close to what the process uses.

/// From this size on an allocation is mapped by itself, and goes back to the kernel when it is freed.
#[cfg(target_env = "gnu")]
const MMAP_THRESHOLD: i32 = 128 << 10;
/// How much free memory may stay at the top of a heap, so that a busy thread does not keep resizing it.
#[cfg(target_env = "gnu")]
const TRIM_THRESHOLD: i32 = 1 << 20;

/// glibc raises its thresholds to the largest block that was ever freed, after which each thread's heap
/// keeps the buffers of a listing or a scrape. And transparent huge pages refill what [`trim`] returns.
/// Both settings cost page faults, so they are for a gateway, whose memory every node pays for.
pub fn configure() {
    // A kernel without huge pages refuses this, and does not need it.
    nix::sys::prctl::set_thp_disable(true).ok();
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes no pointer, and locks the heaps itself.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, MMAP_THRESHOLD);
        libc::mallopt(libc::M_TRIM_THRESHOLD, TRIM_THRESHOLD);
    }
}

/// glibc does not return memory that is freed in the middle of a heap. Listing or scraping thousands of
/// peers frees more than the process otherwise uses, and without this call that would stay resident.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim takes no pointer, and locks the heaps itself.
    unsafe {
        libc::malloc_trim(0);
    }
}
