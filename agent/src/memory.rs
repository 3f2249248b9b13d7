//! The allocator's freed memory.

/// glibc keeps what is freed in the middle of its heaps, and a listing or a scrape of thousands of
/// peers frees more than the process otherwise holds.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and locks the heaps itself.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
