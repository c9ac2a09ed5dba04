//! Opaque objects. The open ones are listed, so that control calls can refuse any other pointer.

use std::any::{TypeId, type_name};
use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Mutex;

use enara_base::lock;

use super::failure::{Failure, Result};
use super::values::{Out, required};

/// The type of each open object, by its address.
static OPEN: Mutex<BTreeMap<usize, TypeId>> = Mutex::new(BTreeMap::new());

/// A pointer that the program says is to an open `T`.
#[repr(transparent)]
pub(crate) struct Handle<T>(*mut T);

impl<T: 'static> Handle<T> {
    /// Puts the object that `make` returns in `out`, or null if it fails.
    pub fn open(
        out: Out<'_, Self>,
        name: &'static str,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<()> {
        let out = MaybeUninit::write(required(out, name)?, Self(ptr::null_mut()));
        out.0 = Box::into_raw(Box::new(make()?));
        lock(&OPEN).insert(out.0.addr(), TypeId::of::<T>());
        Ok(())
    }

    /// A copy, which stays valid even if another thread closes the handle.
    pub fn get(&self) -> Result<T>
    where
        T: Clone + Send + Sync,
    {
        let open = lock(&OPEN);
        self.check(&open)?;
        // SAFETY: a listed address holds a `T`, which cannot be freed while we have the lock.
        Ok(unsafe { &*self.0 }.clone())
    }

    /// Takes the object back. Null gives `None`, as `free` accepts it too.
    pub fn close(self) -> Result<Option<Box<T>>> {
        if self.0.is_null() {
            return Ok(None);
        }
        let mut open = lock(&OPEN);
        self.check(&open)?;
        open.remove(&self.0.addr());
        // SAFETY: `open` made the address from a `Box<T>`, and it is no longer listed.
        Ok(Some(unsafe { Box::from_raw(self.0) }))
    }

    fn check(&self, open: &BTreeMap<usize, TypeId>) -> Result<()> {
        if open.get(&self.0.addr()) == Some(&TypeId::of::<T>()) {
            return Ok(());
        }
        let (address, kind) = (self.0, type_name::<T>().rsplit("::").next().unwrap_or_default());
        let message = format_args!(
            "{address:p} is not an open {kind}: check that opening it succeeded, and do not use \
             it after closing it"
        );
        Err(Failure::new(libc::EBADF, message))
    }
}
