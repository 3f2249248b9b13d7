//! Commands of `bpf(2)` that aya lacks, or offers only to `CAP_SYS_ADMIN`.

use std::ffi::CString;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use aya::Pod;
use aya::maps::{Array, HashMap, IterableMap, MapData};

/// `BPF_NOEXIST`: an update that fails if the map has the key already.
pub const NO_EXIST: u64 = 1;

// From linux/bpf.h.
const PROG_LOAD: i32 = 5;
const OBJ_PIN: i32 = 6;
const OBJ_GET: i32 = 7;
const PROG_QUERY: i32 = 16;
const MAP_LOOKUP_AND_DELETE: i32 = 21;
const MAP_LOOKUP_BATCH: i32 = 24;
const MAP_DELETE_BATCH: i32 = 27;
const PROG_TYPE_SCHED_CLS: u32 = 3;
const TCX_INGRESS: u32 = 46;
const TCX_EGRESS: u32 = 47;
const MOST_TCX_PROGRAMS: usize = 64;
const BATCH: usize = 4096;

/// # Safety
/// `attributes` must be the command's, and each pointer in it valid for what the command does.
unsafe fn bpf<T>(command: i32, attributes: &mut T) -> io::Result<i64> {
    // SAFETY: the caller guarantees that `attributes` suits `command`.
    let result = unsafe {
        libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(attributes), size_of::<T>())
    };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

#[repr(C)]
#[derive(Default)]
struct Batch {
    from: u64,
    next: u64,
    keys: u64,
    values: u64,
    count: u32,
    map: u32,
    flags: [u64; 2],
}

fn descriptor<K: Pod, V: Pod>(map: &impl IterableMap<K, V>) -> u32 {
    map.map().fd().as_fd().as_raw_fd() as u32
}

/// Visits each entry of a hash map or an array once, reading thousands with each system call. aya's
/// iterator goes key by key, and starts over whenever the programs remove its current key.
pub fn for_each<K: Pod, V: Pod>(
    map: &impl IterableMap<K, V>,
    visit: impl FnMut(K, V),
) -> io::Result<()> {
    read_batches(map, usize::MAX, visit)
}

/// The first `count` elements of an array.
pub fn first<V: Pod>(array: &Array<MapData, V>, count: u32) -> io::Result<Vec<V>> {
    let mut values = Vec::with_capacity(count as usize);
    read_batches(array, count as usize, |_, value| values.push(value)).map(|()| values)
}

fn read_batches<K: Pod, V: Pod>(
    map: &impl IterableMap<K, V>,
    mut left: usize,
    mut visit: impl FnMut(K, V),
) -> io::Result<()> {
    let (mut keys, mut values) =
        (Box::<[K]>::new_uninit_slice(BATCH), Box::<[V]>::new_uninit_slice(BATCH));
    let mut cursor = None::<u32>;
    while left > 0 {
        let mut next = 0u32;
        let mut batch = Batch {
            from: cursor.as_ref().map_or(0, |cursor| std::ptr::from_ref(cursor) as u64),
            next: &raw mut next as u64,
            keys: keys.as_mut_ptr() as u64,
            values: values.as_mut_ptr() as u64,
            count: BATCH.min(left) as u32,
            map: descriptor(map),
            ..Batch::default()
        };
        // SAFETY: aya has checked that the map's keys and values have these sizes, and there is
        // room for `count` of each. For both kinds of map, the cursor is a 32-bit index.
        let is_last = match unsafe { bpf(MAP_LOOKUP_BATCH, &mut batch) } {
            Err(error) if error.kind() == io::ErrorKind::NotFound => true,
            result => result.map(|_| false)?,
        };
        for (key, value) in keys.iter().zip(&values).take(batch.count as usize) {
            // SAFETY: the kernel has written this many, and any bytes are a `Pod`.
            let (key, value) =
                unsafe { (MaybeUninit::assume_init_read(key), value.assume_init_read()) };
            visit(key, value);
        }
        if is_last {
            break;
        }
        (cursor, left) = (Some(next), left - batch.count as usize);
    }
    Ok(())
}

/// A record of a ring buffer, if it has the size of a `T`.
pub fn read_record<T: Pod>(record: &[u8]) -> Option<T> {
    // SAFETY: the size is right, and any bytes are a `Pod`.
    (record.len() == size_of::<T>())
        .then(|| unsafe { record.as_ptr().cast::<T>().read_unaligned() })
}

/// Removes an entry of a hash map, and returns the value that it had.
pub fn take<K: Pod, V: Pod>(map: &HashMap<MapData, K, V>, key: &K) -> io::Result<V> {
    let mut value = MaybeUninit::<V>::uninit();
    let (key, to) = (std::ptr::from_ref(key) as u64, value.as_mut_ptr() as u64);
    #[repr(C)]
    struct Element {
        map: [u32; 2],
        key: u64,
        value: u64,
    }
    // SAFETY: aya has checked the sizes of the key and the value. On success the kernel has written
    // the value, and any bytes are a `Pod`.
    unsafe {
        bpf(MAP_LOOKUP_AND_DELETE, &mut Element { map: [descriptor(map), 0], key, value: to })?;
        Ok(value.assume_init())
    }
}

/// Removes those of `keys` that a hash map has.
pub fn remove_all<K: Pod, V: Pod>(map: &HashMap<MapData, K, V>, mut keys: &[K]) -> io::Result<()> {
    while !keys.is_empty() {
        let (count, map) = (keys.len() as u32, descriptor(map));
        let mut batch = Batch { keys: keys.as_ptr() as u64, count, map, ..Batch::default() };
        // SAFETY: aya has checked the size of the keys, and there are `count` of them.
        match unsafe { bpf(MAP_DELETE_BATCH, &mut batch) } {
            // The kernel stops at a missing key, and says how many it has removed before that.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                keys = keys.get(batch.count as usize + 1..).unwrap_or_default();
            }
            result => return result.map(drop),
        }
    }
    Ok(())
}

/// The ids of the programs on a tcx hook, in the order in which they run.
pub fn tcx_programs(device: u32, is_ingress: bool) -> io::Result<Vec<u32>> {
    #[repr(C)]
    #[derive(Default)]
    struct Query {
        device: u32,
        hook: u32,
        flags: [u32; 2],
        ids: u64,
        count: u32,
        padding: u32,
        rest: [u64; 4],
    }

    let mut ids = vec![0u32; MOST_TCX_PROGRAMS];
    let hook = if is_ingress { TCX_INGRESS } else { TCX_EGRESS };
    let mut query = Query {
        device,
        hook,
        ids: ids.as_mut_ptr() as u64,
        count: ids.len() as u32,
        ..Query::default()
    };
    // SAFETY: there is room for `count` ids.
    unsafe { bpf(PROG_QUERY, &mut query) }?;
    ids.truncate(query.count as usize);
    Ok(ids)
}

/// Opens a pinned object.
pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    // SAFETY: this command returns a new descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(pin_command(OBJ_GET, path, 0)? as i32) })
}

/// Pins an object. aya closes a link that it fails to pin, which would detach its program.
pub fn pin(object: &OwnedFd, path: &Path) -> io::Result<()> {
    pin_command(OBJ_PIN, path, object.as_raw_fd()).map(drop)
}

fn pin_command(command: i32, path: &Path, object: i32) -> io::Result<i64> {
    #[repr(C)]
    struct Pin {
        path: u64,
        object: i32,
        flags: u32,
    }

    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path outlives the call.
    unsafe { bpf(command, &mut Pin { path: path.as_ptr() as u64, object, flags: 0 }) }
}

pub fn load_trivial_classifier() -> io::Result<()> {
    #[repr(C)]
    struct Load {
        kind: u32,
        count: u32,
        instructions: u64,
        licence: u64,
    }

    // `r0 = 0` and `exit`.
    let program: [[u8; 8]; 2] = [[0xb7, 0, 0, 0, 0, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]];
    let (instructions, licence) = (program.as_ptr() as u64, c"Dual MIT/GPL".as_ptr() as u64);
    let mut load = Load { kind: PROG_TYPE_SCHED_CLS, count: 2, instructions, licence };
    // SAFETY: both pointers outlive the call, which returns a new descriptor.
    drop(unsafe { OwnedFd::from_raw_fd(bpf(PROG_LOAD, &mut load)? as i32) });
    Ok(())
}
