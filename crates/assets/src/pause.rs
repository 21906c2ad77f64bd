//! A pause binary for arm64, for which catatonit has no release and the clouds' images have no
//! package.
//!
//! It is written as machine code, because building a static arm64 binary would take a cross
//! toolchain in every build of Windlass. `llvm-mc -triple=aarch64 -show-encoding` turns the
//! assembly in the comments into these numbers.

/// The program. The first process of a pod must reap orphans, and exit when it is told to. The
/// kernel reaps the children of a process that ignores SIGCHLD, and it delivers a signal to the
/// first process of a namespace if that signal is blocked.
#[rustfmt::skip]
const INSTRUCTIONS: [u32; 24] = [
    // rt_sigprocmask(SIG_BLOCK, {SIGINT, SIGTERM}, NULL, 8)
    0xd288_0049, // mov  x9, #0x4002
    0xa9bd_7fe9, // stp  x9, xzr, [sp, #-48]!
    0xd280_0000, // mov  x0, #0
    0x9100_03e1, // mov  x1, sp
    0xd280_0002, // mov  x2, #0
    0xd280_0103, // mov  x3, #8
    0xd280_10e8, // mov  x8, #135
    0xd400_0001, // svc  #0
    // rt_sigaction(SIGCHLD, {SIG_IGN}, NULL, 8)
    0xd280_0029, // mov  x9, #1
    0xa901_7fe9, // stp  x9, xzr, [sp, #16]
    0xa902_7fff, // stp  xzr, xzr, [sp, #32]
    0xd280_0220, // mov  x0, #17
    0x9100_43e1, // add  x1, sp, #16
    0xd280_10c8, // mov  x8, #134
    0xd400_0001, // svc  #0
    // rt_sigtimedwait({SIGINT, SIGTERM}, NULL, NULL, 8), again after EINTR
    0x9100_03e0, // mov  x0, sp
    0xd280_0001, // mov  x1, #0
    0xd280_1128, // mov  x8, #137
    0xd400_0001, // svc  #0
    0xb100_101f, // cmn  x0, #4
    0x54ff_ff60, // b.eq #-20
    // exit_group(0)
    0xd280_0000, // mov  x0, #0
    0xd280_0bc8, // mov  x8, #94
    0xd400_0001, // svc  #0
];

const FILE_HEADER_SIZE: u16 = 64;
const PROGRAM_HEADER_SIZE: u16 = 56;
const LOAD_ADDRESS: u64 = 0x40_0000;
/// The largest page size of arm64 kernels.
const ALIGNMENT: u64 = 0x1_0000;

/// Returns a static ELF executable with one segment. It ignores its arguments.
pub fn arm64_pause_binary() -> Vec<u8> {
    let code: Vec<u8> = INSTRUCTIONS
        .iter()
        .flat_map(|instruction| instruction.to_le_bytes())
        .collect();
    let code_offset = u64::from(FILE_HEADER_SIZE + PROGRAM_HEADER_SIZE);
    let file_size = code_offset + code.len() as u64;
    let file_header: [&[u8]; 11] = [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0", // 64 bits, little-endian
        &2u16.to_le_bytes(),                      // ET_EXEC
        &183u16.to_le_bytes(),                    // EM_AARCH64
        &1u32.to_le_bytes(),                      // EV_CURRENT
        &(LOAD_ADDRESS + code_offset).to_le_bytes(), // the entry point
        &u64::from(FILE_HEADER_SIZE).to_le_bytes(), // the offset of the program header
        &[0; 12],                                 // no section headers, and no flags
        &FILE_HEADER_SIZE.to_le_bytes(),
        &PROGRAM_HEADER_SIZE.to_le_bytes(),
        &1u16.to_le_bytes(), // the number of program headers
        &[0; 6],             // no sections
    ];
    let program_header: [&[u8]; 8] = [
        &1u32.to_le_bytes(),         // PT_LOAD
        &5u32.to_le_bytes(),         // readable and executable
        &0u64.to_le_bytes(),         // from the start of the file
        &LOAD_ADDRESS.to_le_bytes(), // virtual
        &LOAD_ADDRESS.to_le_bytes(), // physical
        &file_size.to_le_bytes(),    // in the file
        &file_size.to_le_bytes(),    // in memory
        &ALIGNMENT.to_le_bytes(),
    ];
    [file_header.concat(), program_header.concat(), code].concat()
}
