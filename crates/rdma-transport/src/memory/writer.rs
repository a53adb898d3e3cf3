//! Filling a pool's buffer without first paying for zeroes.

#![allow(unsafe_code)]

use std::{
    fmt, io,
    ops::{Deref, DerefMut},
};

use bytes::{BufMut, buf::UninitSlice};

use super::Buffer;

/// A buffer that is filled from the front, from [`BufferPool::writer`](super::BufferPool::writer).
///
/// Its memory is not zeroed, and may hold another caller's bytes. So it derefs to what has been
/// written and no more, and [`finish`](Self::finish) leaves the rest out. Write to it as a [`BufMut`]
/// or an [`io::Write`], or with [`read_at`](Self::read_at).
///
/// ```
/// use bytes::BufMut;
/// # use rdma_transport::memory::BufferPool;
/// let mut writer = BufferPool::global().writer(1 << 20)?;
/// writer.put_slice(b"the end of a file");
/// assert_eq!(writer.finish().len(), 17);
/// # Ok::<(), rdma_transport::Error>(())
/// ```
pub struct BufferWriter {
    buffer: Buffer,
    written: usize,
}

impl BufferWriter {
    pub(crate) fn new(buffer: Buffer) -> Self {
        Self { buffer, written: 0 }
    }

    /// How many bytes it can hold in all.
    pub fn capacity(&self) -> usize {
        self.buffer.len()
    }

    /// Appends what one read of `file` gives from `offset`, up to the room that is left, and returns
    /// how much that was. The kernel writes it in place, and `O_DIRECT` works. This blocks.
    #[cfg(unix)]
    pub fn read_at(&mut self, file: &std::fs::File, offset: u64) -> io::Result<usize> {
        use std::os::unix::fs::FileExt;
        // Any other reader could look at the old bytes, or claim some that it had not written.
        let len = file.read_at(&mut self.buffer[self.written..], offset)?;
        self.written += len;
        Ok(len)
    }

    /// Forgets all but the first `len` bytes that have been written.
    pub fn truncate(&mut self, len: usize) {
        self.written = self.written.min(len);
    }

    /// What has been written.
    pub fn finish(mut self) -> Buffer {
        self.buffer.truncate(self.written);
        self.buffer
    }

    /// All of the memory, for a caller that shows none of it before it is filled.
    pub(super) fn into_unwritten(self) -> Buffer {
        self.buffer
    }
}

// SAFETY: the chunk is the unwritten part of our own buffer, which `remaining_mut` measures.
unsafe impl BufMut for BufferWriter {
    fn remaining_mut(&self) -> usize {
        self.capacity() - self.written
    }

    unsafe fn advance_mut(&mut self, len: usize) {
        assert!(
            len <= self.remaining_mut(),
            "advanced past the buffer's end"
        );
        self.written += len;
    }

    fn chunk_mut(&mut self) -> &mut UninitSlice {
        UninitSlice::new(&mut self.buffer[self.written..])
    }

    fn put_slice(&mut self, bytes: &[u8]) {
        (&mut self.buffer[self.written..]).put_slice(bytes);
        self.written += bytes.len();
    }
}

impl io::Write for BufferWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let len = bytes.len().min(self.remaining_mut());
        self.put_slice(&bytes[..len]);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Deref for BufferWriter {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer[..self.written]
    }
}

impl DerefMut for BufferWriter {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.buffer[..self.written]
    }
}

impl fmt::Debug for BufferWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BufferWriter({} of {} B)", self.written, self.capacity())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use futures::FutureExt;

    use super::*;
    use crate::memory::BufferPool;

    fn over_old_bytes() -> BufferWriter {
        let pool = BufferPool::new(1 << 20);
        pool.get(8192).unwrap().fill(0xAA);
        pool.writer(8000).unwrap()
    }

    #[test]
    fn no_way_leads_past_what_was_written() {
        let mut writer = over_old_bytes();
        assert!(writer.is_empty() && writer.capacity() == 8000);
        writer.put_u16(0x0102);
        writer.put_bytes(3, 2);
        writer[0] = 9;
        assert_eq!(*writer, [9, 2, 3, 3]);
        let mut buffer = writer.finish();
        let returned = buffer.on_return();
        assert_eq!(buffer.split_to(usize::MAX).freeze(), [9, 2, 3, 3][..]);
        drop(buffer);
        assert_eq!(returned.now_or_never().unwrap().len(), 4);
    }

    #[test]
    fn a_write_stops_at_the_end() {
        let mut writer = over_old_bytes();
        assert_eq!(writer.write(&[1; 9000]).unwrap(), 8000);
        assert_eq!(
            writer.write_all(&[1]).unwrap_err().kind(),
            io::ErrorKind::WriteZero
        );
        assert_eq!(writer.finish()[..], [1; 8000]);
    }

    #[test]
    fn a_short_read_gives_only_the_end_of_the_file() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
        let (file, text) = (
            std::fs::File::open(path).unwrap(),
            std::fs::read(path).unwrap(),
        );
        let mut writer = over_old_bytes();
        writer.put_u8(b'>');
        assert_eq!(writer.read_at(&file, 10).unwrap(), text.len() - 10);
        assert_eq!(writer.read_at(&file, 1 << 20).unwrap(), 0);
        assert_eq!(writer.finish()[..], [b">", &text[10..]].concat());
    }
}
