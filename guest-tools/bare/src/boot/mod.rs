//! What makes the library a kernel. It would clash with a host program's runtime.

core::arch::global_asm!(
    include_str!("entry.s"),
    include_str!("libc.s"),
    main = sym crate::main,
    exception = sym crate::exception,
    options(att_syntax),
);

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    crate::power::crash(info)
}
