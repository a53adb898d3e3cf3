# shellcheck shell=bash
# Builds what a lab guest boots from, out of Debian's packages. Any edit here rebuilds the images.
#
#   vmlinux       the kernel
#   modules.cpio  busybox, the modules and their load order
#   scratch.img   an empty ext4 disk

kernel_series=6.12

# need_image DRIVER: sets `image` to the folder that holds those files.
need_image() {
  image=${cache:?}/lab-$1-$(fingerprint "${BASH_SOURCE[0]}")
  [[ ! -d $image ]] || return 0
  need_image_tools "$1"
  build_once "$image" build_image "$1"
}

need_image_tools() {
  need_packages binutils busybox-static cpio e2fsprogs kmod xz-utils zstd
  [[ $1 != siw ]] || need_packages gcc libelf1 make
}

build_image() {
  local driver=$1 package kernel_release
  say "building the $driver guest image in ${cache:?}; this happens once and takes a minute or two"
  package=$(private_apt apt-cache depends "linux-image-$kernel_series-amd64" |
    sed -n 's/^ *Depends: \(linux-image-.*\)/\1/p') || true
  [[ $package ]] || die "apt offers no Linux $kernel_series; enable the bookworm-security source"
  kernel_release=${package#linux-image-}
  unpack_packages tree "$package"

  # The crc32 modules are asked for by algorithm at run time, so no dependency names them.
  local modules=(9p 9pnet_virtio overlay virtio_console virtio_blk virtio_net dummy veth sch_netem
    crc32_generic crc32c_generic libcrc32c ext4 rdma_ucm)
  if [[ $driver == siw ]]; then
    compile_siw "$kernel_release"
    modules+=(siw)
  else
    modules+=(rdma_rxe)
  fi
  pack_modules "$kernel_release" "${modules[@]}"
  expand_kernel "tree/boot/vmlinuz-$kernel_release"
  truncate -s 8G out/scratch.img
  mkfs.ext4 -q -O ^has_journal,^resize_inode -T largefile -m 0 out/scratch.img
}

# Debian ships the source of siw but not the module.
compile_siw() {
  local kernel_release=$1 version=${1%-amd64} src=$PWD/tree/usr/src
  local siw=linux-source-$kernel_series/drivers/infiniband/sw/siw
  unpack_packages tree "linux-source-$kernel_series" "linux-kbuild-$version" \
    "linux-headers-$kernel_release" "linux-headers-$version-common"
  xz -dc -T0 "$src/linux-source-$kernel_series.tar.xz" | tar -x "$siw"
  # The headers expect to be installed under /usr/src.
  sed -i "s|/usr/src|$src|g" "$src/linux-headers-$kernel_release/Makefile"
  make --silent --jobs "$(nproc)" -C "$src/linux-headers-$kernel_release" M="$PWD/$siw" \
    CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules >&2
  cp "$siw/siw.ko" "tree/lib/modules/$kernel_release/kernel/"
}

pack_modules() {
  local kernel_release=$1 file name
  mkdir -p initrd/bin initrd/modules
  cp /bin/busybox initrd/bin/
  depmod --basedir tree "$kernel_release"
  modprobe --config /dev/null --dirname "$PWD/tree" --set-version "$kernel_release" --show-depends --all "${@:2}" |
    awk '$1 == "insmod" { print $2 }' >wanted
  while read -r file; do
    name=$(basename "$file" .xz)
    [[ ! -e initrd/modules/$name ]] || continue
    xz -dcf "$file" >"initrd/modules/$name"
    # Checking type information and signatures is slow under emulation; this drops both.
    objcopy --strip-debug --remove-section .BTF "initrd/modules/$name"
    echo "$name" >>initrd/modules/order
  done <wanted
  (cd initrd && find . | cpio --quiet --create --format newc --owner 0:0) >out/modules.cpio
}

# QEMU can boot the plain ELF kernel, which spares every boot an emulated decompression.
# The offsets are those of the x86 boot protocol's header.
expand_kernel() {
  local setup_sectors offset length
  setup_sectors=$(od -An -tu1 -j $((0x1f1)) -N1 "$1")
  read -r offset length < <(od -An -tu4 -j $((0x248)) -N8 "$1")
  # The payload's last four bytes hold its expanded size. zstd reads xz as well as its own format.
  dd if="$1" iflag=skip_bytes,count_bytes bs=1M status=none \
    skip=$(((setup_sectors + 1) * 512 + offset)) count=$((length - 4)) | zstd -qdc >out/vmlinux
}
