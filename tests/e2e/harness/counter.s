# A boot sector that counts its boots, each in a sector of its own. It prints "boot " and the
# character that is this far after "0". Then it echoes keys, and powers off at "!".
    .code16
    .globl _start
_start:
    xor %ax, %ax
    mov %ax, %ds
    mov $packet, %si
next:
    incw sector
    mov $0x4200, %ax
    int $0x13
    cmpb $0, 0x8000
    jne next
    incb 0x8000
    mov $0x4300, %ax
    int $0x13
    mov sector, %al
    add %al, count

    mov $greeting, %si
greet:
    lodsb
    call print
    cmp $end_of_greeting, %si
    jne greet
echo:
    xor %ax, %ax
    int $0x16
    cmp $'!', %al
    je off
    call print
    jmp echo
off:
    mov $0x604, %dx
    mov $0x2000, %ax
    out %ax, %dx
    hlt
print:
    mov $0x0e, %ah
    mov $7, %bx
    int $0x10
    ret

greeting: .ascii "boot "
count: .ascii "0."
end_of_greeting:
packet: .word 16, 1, 0x8000, 0
sector: .quad 0
    .org 510
    .word 0xaa55
