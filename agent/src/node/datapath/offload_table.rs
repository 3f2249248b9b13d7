//! The offload table in the kernel: its pages, and the control record that the programs obey.

use anyhow::{Context, Result, anyhow};
use aya::Ebpf;
use aya::maps::{Array, ArrayOfMaps, MapData};
use parking_lot::Mutex;
use wgnode_abi::offload::{CELLS_IN_PAGE, Control, Offload, PAGE_FLAGS, ticks};
use wgnode_abi::{Address, V4, V6};

use crate::node::datapath::pins::take_unpinned_of;
use crate::node::datapath::syscall;

type Page<A> = Array<MapData, Offload<A>>;

pub struct Offloads {
    pub v4: OffloadTable<V4>,
    pub v6: OffloadTable<V6>,
}

impl Offloads {
    pub fn open(ebpf: &mut Ebpf) -> Result<Self> {
        Ok(Self { v4: OffloadTable::open(ebpf)?, v6: OffloadTable::open(ebpf)? })
    }

    /// Ends every offload. A flow's next packet takes the kernel's path, and may start a new one.
    pub fn invalidate(&self) -> Result<()> {
        self.change(|control| control.generation = control.generation.wrapping_add(1))
    }

    /// Lets offloads of up to `lifetime` carry packets until `watched_until`.
    pub fn renew(&self, watched_until: u64, lifetime: u64) -> Result<()> {
        self.change(|control| {
            (control.watched_until, control.lifetime) = (watched_until, ticks(lifetime));
        })
    }

    fn change(&self, change: impl Fn(&mut Control)) -> Result<()> {
        self.v4.change(&change).and(self.v6.change(&change))
    }
}

pub struct OffloadTable<A: Address> {
    directory: Mutex<ArrayOfMaps<MapData, Page<A>>>,
    pages: Mutex<Vec<Page<A>>>,
    control: Mutex<(Array<MapData, Control>, Control)>,
}

impl<A: Address> OffloadTable<A> {
    fn open(ebpf: &mut Ebpf) -> Result<Self> {
        let seed = getrandom::u32().map_err(|error| anyhow!("getting a random seed: {error}"))?;
        let control = Control { seed, ..Control::default() };
        let table = Self {
            directory: Mutex::new(take_unpinned_of::<A, _>(ebpf, "OFFLOADS")?),
            pages: Mutex::default(),
            control: Mutex::new((take_unpinned_of::<A, _>(ebpf, "control")?, control)),
        };
        table.grow(1).map(|()| table)
    }

    pub fn control(&self) -> Control {
        self.control.lock().1
    }

    fn change(&self, change: impl FnOnce(&mut Control)) -> Result<()> {
        let (map, control) = &mut *self.control.lock();
        change(control);
        map.set(0, *control, 0).context("writing the control record of offloads")
    }

    pub fn pages(&self) -> u32 {
        (self.control().last_cell + 1) / CELLS_IN_PAGE
    }

    /// `pages` must be a power of two. This takes a while: the kernel waits for the running programs
    /// after each page.
    pub fn grow(&self, pages: u32) -> Result<()> {
        let present = self.pages.lock().len() as u32;
        for index in present..pages {
            let page =
                Page::create(CELLS_IN_PAGE, PAGE_FLAGS).context("making room for offloads")?;
            self.directory.lock().set(index, &page, 0).context("adding a page of offloads")?;
            self.pages.lock().push(page);
        }
        // Most cells are now in the wrong set, where nothing would end their offloads.
        self.change(|control| {
            control.last_cell = pages * CELLS_IN_PAGE - 1;
            control.generation = control.generation.wrapping_add(1);
        })
    }

    pub fn cell(&self, index: u32) -> Option<Offload<A>> {
        let pages = self.pages.lock();
        pages.get((index / CELLS_IN_PAGE) as usize)?.get(&(index % CELLS_IN_PAGE), 0).ok()
    }

    pub fn set_cell(&self, index: u32, cell: Offload<A>) -> Option<()> {
        let mut pages = self.pages.lock();
        pages.get_mut((index / CELLS_IN_PAGE) as usize)?.set(index % CELLS_IN_PAGE, cell, 0).ok()
    }

    pub fn for_each(&self, mut visit: impl FnMut(Offload<A>)) -> Result<()> {
        (0..self.pages() as usize).try_for_each(|index| {
            syscall::for_each(&self.pages.lock()[index], |_, cell| visit(cell))
                .context("reading the offloads")
        })
    }
}
