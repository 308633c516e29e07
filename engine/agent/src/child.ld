/* Puts together the code that a command's child runs between fork and exec.

   A fork copies no page table entries for the program's text. The child faults it in again, 64 KiB at a time,
   and would do so at a dozen places. A pattern that no longer matches costs only one of those faults:
   `perf record -e page-faults -c 1 -d -p AGENT` shows them. */
SECTIONS {
  .text.child : ALIGN(0x10000) {
    *(.text.*dsec_agent*4user* .text.*dsec_agent*7program* .text.*dsec_agent*Process4fork* .text.*dsec_agent*6detach*)
    *(.text.*copy_if_changed* .text.*3std3sys2fs8metadata .text.*try_statx*)
    *(.text.*dsec_agent*heap* .text.*___rust_*alloc)
    *(.text.*dsec_linux*finish_joining* .text.*dsec_linux*keep_only* .text.*dsec_linux..error..Context*)

    *(.text.*std3sys7process* .text.*3std*unix2os5chdir .text.*3std*Path5__join .text.*3std5panic12catch_unwind*)
    *(.text.*3std*File6open_c .text.*3std*OpenOptions5__open .text.*8read_buf* .text.*default_read_to_end*)
    *(.text.*RawVecInner* .text.*alloc7raw_vec*RawVec$*grow_one* .text.*3ffi5c_str* .text.*5btree3map*OsString*)
    *(.text.*from_utf8_lossy .text.*Utf8Chunks*4next .text.*memchr_aligned .text.*3str4iter*Lines*4next)
    *(.text.*trim_matches* .text.*str..iter..Split* .text.*Cow*into_owned*)
    *(.text.*map..Map$*try_fold* .text.*GenericShunt*4next*)

    *libc.a:malloc.o(.text)
    *libc.a:exec*.o(.text) *libc.a:alloca_cutoff.o(.text) *libc.a:getenv.o(.text)
    *libc.a:*sigaction.o(.text) *libc.a:signal.o(.text) *libc.a:pthread_sigmask.o(.text)
    *libc.a:syscall.o(.text) *libc.a:open64.o(.text) *libc.a:read.o(.text) *libc.a:close.o(.text)
    *libc.a:dup2.o(.text) *libc.a:chdir.o(.text)
    *libc.a:mem*-avx2.o(.text*) *libc.a:memcmp-avx2-movbe.o(.text*) *libc.a:memmove-avx-unaligned-erms.o(.text*)
    *libc.a:str*-avx2.o(.text*)
    *libc.a:mem*-evex*.o(.text*) *libc.a:str*-evex.o(.text*)
  }
} INSERT AFTER .text;
