//! A stopped tracee's system calls on x86-64.

use libc::{c_long, user_regs_struct};

const SYSCALL_INSTRUCTION_BYTES: u64 = 2;
/// What a function may use below the stack pointer.
const RED_ZONE_BYTES: u64 = 128;

/// The system call that a tracee is stopped in.
pub struct Call {
    /// Which call it is.
    pub number: c_long,
    /// Its arguments, used or not.
    pub arguments: [u64; 6],
    /// What it returned, or minus its errno.
    pub result: i64,
}

pub fn call(registers: &user_regs_struct) -> Call {
    let r = registers;
    Call {
        number: r.orig_rax.cast_signed(),
        arguments: [r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9],
        result: r.rax.cast_signed(),
    }
}

/// Registers with which a tracee that has just made one call makes another.
pub fn again(
    registers: user_regs_struct,
    number: c_long,
    [rdi, rsi, rdx, r10, r8, r9]: [u64; 6],
) -> user_regs_struct {
    user_regs_struct {
        rip: registers.rip - SYSCALL_INSTRUCTION_BYTES,
        rax: number.cast_unsigned(),
        rdi,
        rsi,
        rdx,
        r10,
        r8,
        r9,
        ..registers
    }
}

/// Registers with which a tracee that is on its way into a call makes another in its place.
pub fn instead(registers: user_regs_struct, number: c_long) -> user_regs_struct {
    user_regs_struct {
        orig_rax: number.cast_unsigned(),
        ..registers
    }
}

/// Registers with which a tracee's call has ended in `result`.
pub fn returning(registers: user_regs_struct, result: i64) -> user_regs_struct {
    user_regs_struct {
        rax: result.cast_unsigned(),
        ..registers
    }
}

/// The address of so many `bytes` of stack that the tracee is not using.
pub fn scratch(registers: &user_regs_struct, bytes: usize) -> u64 {
    registers.rsp - RED_ZONE_BYTES - bytes.next_multiple_of(8) as u64
}
