//! Returns freed heap memory to the kernel.

/// glibc does not return memory that is freed in the middle of a heap. Listing or scraping thousands of
/// peers frees more than the process otherwise uses, and without this call that would stay resident.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim takes no pointer, and locks the heaps itself.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
