//! Files that are mapped into memory: which a card can use, and what is said of the others.

#![allow(unsafe_code)]

use std::{
    fs::{self, File},
    os::fd::FromRawFd,
};

use memmap2::MmapOptions;
use rdma_rpc::{
    Code, Copies, ErrorKind,
    memory::{Arena, Buffer},
};
use rdma_rpc_tests::{Client, Rig, assert_fails};
use rdma_transport::{
    on_every_fabric,
    testing::{Fabric, pattern},
};

use crate::attachments::{carrying, echo_attachment};

on_every_fabric!(each_kind_of_mapping_moves_in_place_or_is_refused_with_its_cause);

const LEN: usize = 2 << 20;

/// A file that has been deleted, so that nothing else can change it.
fn file_in(folder: &str, fabric: &Fabric) -> File {
    let path = format!(
        "{folder}/mapped-{}-{}",
        std::process::id(),
        fabric.address().scheme()
    );
    fs::write(&path, pattern(1, LEN)).unwrap();
    let file = File::options().read(true).write(true).open(&path).unwrap();
    fs::remove_file(path).unwrap();
    file
}

async fn each_kind_of_mapping_moves_in_place_or_is_refused_with_its_cause(fabric: Fabric) {
    let disk = match fabric {
        Fabric::Device => std::env::temp_dir().display().to_string(),
        _ => env!("CARGO_TARGET_TMPDIR").to_owned(),
    };
    let on_disk = file_in(&disk, &fabric);
    // In the lab, /dev/shm is no tmpfs.
    let in_memory = match fabric {
        // SAFETY: the name is a C string, and the descriptor is new. An error would panic here.
        Fabric::Device => unsafe { File::from_raw_fd(libc::memfd_create(c"test".as_ptr(), 0)) },
        _ => file_in("/dev/shm", &fabric),
    };
    in_memory.set_len(LEN as u64).unwrap();
    let options = MmapOptions::new();
    // SAFETY: nothing writes to the file on disk, and each of the others has one mapping.
    let (read_only, shared, shared_again, private, on_tmpfs) = unsafe {
        (
            options.map(&on_disk).unwrap(),
            options.map_mut(&on_disk).unwrap(),
            options.map_mut(&on_disk).unwrap(),
            options.map_copy_read_only(&on_disk).unwrap(),
            options.map_mut(&in_memory).unwrap(),
        )
    };
    let refusals = [
        (Arena::register(shared).await, "Arena::register_read_only"),
        (Arena::register_read_only(private).await, "Linux would copy"),
    ];
    for (refusal, remedy) in refusals {
        let error = refusal.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains(remedy),
            "{error}"
        );
    }

    let rig = Rig::start(&fabric.address()).await;
    let (client, channel) = rig.connect().await;
    let source = Arena::register_read_only(read_only).await.unwrap();
    assert!(
        source
            .slice_mut(0..1)
            .unwrap_err()
            .to_string()
            .contains("read-only")
    );
    let mut target = Arena::register(on_tmpfs)
        .await
        .unwrap()
        .slice_mut(0..LEN)
        .unwrap();
    target.fill(0);
    let reply = echo_attachment(&client, source.slice(0..LEN).unwrap()).await;
    assert!(reply.receive_into([target]).await.unwrap()[0][..] == pattern(1, LEN));
    if matches!(fabric, Fabric::Tcp) {
        return;
    }
    assert_eq!(channel.stats().copies, Copies::default());

    let unfit = Buffer::register(shared_again).freeze();
    let reply = echo_attachment(&client, unfit.clone()).await;
    assert!(reply.receive().await.unwrap()[..] == pattern(1, LEN));
    assert_eq!(channel.stats().copies.file_mapping, 1);
    let strict = Client::new(rig.builder().require_zero_copy().lazy());
    assert_fails(
        strict.run(carrying(1, unfit)).await,
        Code::FailedPrecondition,
        "register_read_only",
    );
}
