//! The microVM monitor on KVM, and its stand-in on QEMU.
