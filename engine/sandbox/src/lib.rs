//! What a sandbox is like inside. A node's launcher and a microVM's first process both build theirs from this,
//! so that a command finds the same machine in either.

pub mod changes;
pub mod dns;
pub mod ids;
pub mod init;
pub mod parking;
pub mod rootfs;
pub mod skeleton;
mod sys;
