//! A framed queue.
