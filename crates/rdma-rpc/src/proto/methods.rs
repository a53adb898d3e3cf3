//! The numbers that stand for methods on one connection. A method's first call names it, and gives
//! it the next number.

use std::collections::HashMap;

use crate::{
    Error, Method, Status,
    method::is_valid_path,
    wire::{frame::UNNUMBERED, violation},
};

/// The most methods that get a number. Any others are named in every call.
const MAX_METHODS: usize = 1024;

#[derive(Default)]
pub(super) struct ClientMethods {
    by_number: Vec<Method>,
    by_path: HashMap<Box<str>, u16>,
    last_used: u16,
}

impl ClientMethods {
    pub(super) fn by_number(&self) -> &[Method] {
        &self.by_number
    }

    /// Its number, if the server has been told of it.
    #[inline(always)]
    pub(super) fn known_number(&mut self, method: &Method) -> Option<u16> {
        // The path that was used last is found without hashing it.
        let last = self.by_number.get(usize::from(self.last_used))?;
        if !std::ptr::eq(last.path(), method.path()) && last.path() != method.path() {
            self.last_used = self.look_up(method.path())?;
        }
        Some(self.last_used)
    }

    #[inline(never)]
    fn look_up(&self, path: &str) -> Option<u16> {
        // Stubs' paths are static, so their addresses find them sooner than hashing would.
        let mut first = self.by_number.iter().take(32);
        let found = first.position(|known| std::ptr::eq(known.path(), path));
        found.map_or_else(|| self.by_path.get(path).copied(), |it| Some(it as u16))
    }

    /// The number to send, and whether the name has to go with it.
    pub(super) fn number(&mut self, method: &Method) -> Result<(u16, bool), Status> {
        let path = method.path();
        if let Some(number) = self.known_number(method) {
            return Ok((number, false));
        } else if !is_valid_path(path.as_bytes()) {
            return Err(Status::invalid_argument(format!(
                "the method {path:?} is not a path like /package.Service/Method \
                 of at most 255 printable characters"
            )));
        }
        Ok(match self.by_number.len() {
            MAX_METHODS.. => (UNNUMBERED, true),
            next => (next as u16, true),
        })
    }

    /// A frame that names `method` has been written, so the server now knows its number.
    pub(super) fn on_named(&mut self, method: Method) {
        if self.by_number.len() < MAX_METHODS {
            self.last_used = self.by_number.len() as u16;
            self.by_path.insert(method.path().into(), self.last_used);
            self.by_number.push(method);
        }
    }
}

#[derive(Default)]
pub(super) struct ServerMethods(Vec<Method>);

impl ServerMethods {
    pub(super) fn get(&self, number: u16) -> Option<&Method> {
        self.0.get(usize::from(number))
    }

    pub(super) fn resolve(&mut self, number: u16, name: Option<Box<str>>) -> Result<Method, Error> {
        let (known, index) = (&mut self.0, usize::from(number));
        match name {
            None if index < known.len() => Ok(known[index].clone()),
            Some(name) if number == UNNUMBERED => Ok(Method::new(name).of_unknown_shape()),
            Some(name) if index == known.len() && index < MAX_METHODS => {
                let method = Method::interned(name).of_unknown_shape();
                known.push(method.clone());
                Ok(method)
            }
            _ => Err(violation(format_args!(
                "the method number {number} is unknown or out of turn"
            ))),
        }
    }
}
