//! Making a stopped tracee run one system call on x86-64.

use libc::{c_long, user_regs_struct};

/// `syscall; int3`, as the word to write at the instruction pointer.
pub(super) const SYSCALL_THEN_TRAP: c_long = 0xcc_05_0f;

pub(super) fn instruction_pointer(registers: &user_regs_struct) -> u64 {
    registers.rip
}

pub(super) fn with_syscall(
    registers: user_regs_struct,
    number: c_long,
    [rdi, rsi, rdx]: [u64; 3],
) -> user_regs_struct {
    user_regs_struct {
        rax: number.cast_unsigned(),
        rdi,
        rsi,
        rdx,
        ..registers
    }
}

pub(super) fn syscall_result(registers: &user_regs_struct) -> i64 {
    registers.rax.cast_signed()
}

/// `AUDIT_ARCH_X86_64`: how a seccomp filter knows this architecture's system calls.
pub(crate) const AUDIT_ARCH: u32 = 0xc000_003e;
