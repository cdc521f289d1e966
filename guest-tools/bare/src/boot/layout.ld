/* One segment, with zeroed data in the file too: not every loader clears memory on a reboot. */
ENTRY(pvh_entry)

PHDRS {
    image PT_LOAD FLAGS(7);
    note PT_NOTE;
}

SECTIONS {
    . = 2M;
    .text : { *(.text .text.*) } :image
    .note : { KEEP(*(.note.pvh)) } :image :note
    .rodata : { *(.rodata .rodata.*) } :image
    .got : { *(.got .got.*) } :image
    .data : { *(.data .data.* .bss .bss.*) . = ALIGN(4K); } :image
    image_end = .;
    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table* .note.* .comment) }
}
