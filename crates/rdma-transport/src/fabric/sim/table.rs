//! A network's ends, each found in constant time, so that the simulation adds no growth of its
//! own to what is measured on it.

/// Names one entry, and never a later one in its place. Older ids sort first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Id {
    pub(super) serial: u64,
    place: usize,
}

pub(crate) struct Table<T> {
    places: Vec<Option<(Id, T)>>,
    free: Vec<usize>,
    last_serial: u64,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self {
            places: Vec::new(),
            free: Vec::new(),
            last_serial: 0,
        }
    }
}

fn holding<T>(place: &mut Option<(Id, T)>, id: Id) -> Option<&mut T> {
    let (own, entry) = place.as_mut()?;
    (own.serial == id.serial).then_some(entry)
}

impl<T> Table<T> {
    pub(super) fn insert(&mut self, make: impl FnOnce(Id) -> T) -> Id {
        let place = self.free.pop().unwrap_or_else(|| {
            self.places.push(None);
            self.places.len() - 1
        });
        self.last_serial += 1;
        let serial = self.last_serial;
        let id = Id { serial, place };
        self.places[place] = Some((id, make(id)));
        id
    }

    pub(super) fn get_mut(&mut self, id: Id) -> Option<&mut T> {
        holding(self.places.get_mut(id.place)?, id)
    }

    pub(super) fn pair(&mut self, first: Id, second: Option<Id>) -> [Option<&mut T>; 2] {
        match second.filter(|second| second.place != first.place) {
            Some(second) => match self.places.get_disjoint_mut([first.place, second.place]) {
                Ok([one, other]) => [holding(one, first), holding(other, second)],
                Err(_) => [None, None],
            },
            None => [self.get_mut(first), None],
        }
    }

    pub(super) fn remove(&mut self, id: Id) -> Option<T> {
        self.get_mut(id)?;
        self.free.push(id.place);
        self.places[id.place].take().map(|(_, entry)| entry)
    }

    /// The ids of the entries that are `wanted`, oldest first.
    pub(crate) fn ids(&self, wanted: impl Fn(&T) -> bool) -> Vec<Id> {
        let chosen = self.places.iter().flatten().filter(|(_, it)| wanted(it));
        let mut ids = Vec::from_iter(chosen.map(|(id, _)| *id));
        ids.sort();
        ids
    }
}
