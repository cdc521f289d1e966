# All that runs in ring 0. Some hosts emulate it, so every table is laid out by the assembler.

.set KERNEL_CODE, 0x08
.set KERNEL_DATA, 0x10
.set USER_DATA, 0x18 | 3
.set USER_CODE, 0x20 | 3
.set TASK, 0x28
.set TABLE, 0x27                        # present, writable, user, accessed
.set LARGE_PAGE, TABLE | 0xc0           # and dirty, 2 MiB
.set EXCEPTIONS, 32
.set GENERAL_PROTECTION, 13
.set HLT_OPCODE, 0xf4
.set STUB_BYTES, 16
.set TSS_BYTES, 104
.set PORT_MAP_BYTES, 65536 / 8 + 1
# I/O privilege level 3. QEMU's emulation of KVM ignores the task's port map once a VMM has read and
# written the vCPU's registers, because KVM then marks the task as busy.
.set USER_FLAGS, 0x3002

.pushsection .note.pvh, "a", @note
.balign 4
    .long 4, 8, 18                      # XEN_ELFNOTE_PHYS32_ENTRY
    .asciz "Xen"
    .quad pvh_entry
.popsection

.pushsection .text.entry, "ax"
.code32
.global pvh_entry
pvh_entry:                              # %ebx points to the start info
    cld
    mov %ebx, %ebp
    lgdt gdt_pointer
    mov $0x620, %eax                    # PAE and SSE
    mov %eax, %cr4
    mov $top_table, %eax
    mov %eax, %cr3
    mov $0xc0000080, %ecx               # EFER
    rdmsr
    or $0x100, %eax                     # long mode
    wrmsr
    mov $0x80010033, %eax               # paging, protection and a native FPU
    mov %eax, %cr0
    ljmp $KERNEL_CODE, $long_mode

.code64
long_mode:
    mov $KERNEL_DATA, %eax
    mov %eax, %ss
    mov %eax, %ds
    mov %eax, %es
    mov $kernel_stack, %esp

    # Descriptors split addresses in pieces, which the linker cannot do.
    mov $tss, %eax
    mov %ax, gdt + TASK + 2
    shr $16, %eax
    mov %al, gdt + TASK + 4
    mov $TASK, %eax
    ltr %ax
    mov $idt, %edi
    mov $stubs, %edx
1:  mov %edx, %eax
    mov %ax, (%rdi)
    shr $16, %eax
    mov %ax, 6(%rdi)
    add $STUB_BYTES, %edx
    add $16, %edi
    cmp $idt_end, %edi
    jne 1b
    lidt idt_pointer

    xor %esi, %esi
    mov $0x40000000, %eax
    cpuid
    cmp $0x4b4d564b, %ebx               # "KVMK"
    jne 2f
    mov $0x40000001, %eax
    cpuid
    test $8, %eax                       # KVM_FEATURE_CLOCKSOURCE2
    jz 2f
    mov $kvmclock, %esi
    lea 1(%rsi), %eax
    xor %edx, %edx
    mov $0x4b564d01, %ecx               # MSR_KVM_SYSTEM_TIME_NEW
    wrmsr

2:  mov %ebp, %edi
    mov $top_table, %edx
    mov $image_end, %ecx
    mov ${main}, %eax

# Calls %rax in ring 3, on an empty stack and with interrupts off.
enter_ring_3:
    push $USER_DATA
    push $user_stack - 8
    push $USER_FLAGS
    push $USER_CODE
    push %rax
    iretq

.balign STUB_BYTES
stubs:
.set vector, 0
.rept EXCEPTIONS
    .balign STUB_BYTES
    .if ((0x60227d00 >> vector) & 1) == 0
    push $0                             # in place of an error code
    .endif
    push $vector
    jmp exception
    .set vector, vector + 1
.endr

# The timer's vector follows the exceptions. It only arrives in `halt`, and returns to ring 3.
.balign STUB_BYTES
wake:
    mov $kernel_stack - 5 * 8, %esp
    iretq

# Stands in for a HLT instruction in ring 3.
halt:
    incq 16(%rsp)
1:  sti
    hlt
    jmp 1b

exception:
    cmpq $GENERAL_PROTECTION, (%rsp)
    jne 1f
    mov 16(%rsp), %rax
    cmpb $HLT_OPCODE, (%rax)
    je halt
1:  pop %rdi
    pop %rsi
    pop %rdx
    mov %cr2, %rcx
    mov ${exception}, %eax
    jmp enter_ring_3
.popsection

.pushsection .data.entry, "aw"
.balign 4096
top_table:
    .quad low_table + TABLE
    .fill 511, 8, 0
low_table:                              # maps the first 4 GiB to themselves
    .quad directories + TABLE, directories + 0x1000 + TABLE
    .quad directories + 0x2000 + TABLE, directories + 0x3000 + TABLE
    .fill 508, 8, 0
directories:
.set frame, 0
.rept 2048
    .quad frame << 21 | LARGE_PAGE
    .set frame, frame + 1
.endr

    .fill 128 * 1024
user_stack:
    .fill 4096
kernel_stack:

kvmclock:
    .fill 64

gdt:
    .quad 0
    .quad 0x00af9b000000ffff, 0x00cf93000000ffff
    .quad 0x00cff3000000ffff, 0x00affb000000ffff
    .quad 0x0000890000000000 + TSS_BYTES + PORT_MAP_BYTES - 1, 0
gdt_end:

idt:
.rept EXCEPTIONS + 1
    .word 0, KERNEL_CODE, 0x8e00, 0, 0, 0, 0, 0
.endr
idt_end:

gdt_pointer:
    .word gdt_end - gdt - 1
    .quad gdt
idt_pointer:
    .word idt_end - idt - 1
    .quad idt

.balign 128
tss:
    .long 0
    .quad kernel_stack
    .fill TSS_BYTES - 14
    .word TSS_BYTES
    .fill PORT_MAP_BYTES - 1            # ring 3 may use every port
    .byte 0xff
.popsection
