//! The C library's calls that take a path, which show the program [our sysfs](crate::sysfs).

use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use super::*;
use crate::sysfs;

/// None of the calls has over five arguments, and each is an integer or a pointer. On x86-64 and
/// aarch64 those go in the same registers whatever their types, and if the call is variadic.
type Call = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize) -> isize;

macro_rules! redirect {
    ($(argument $index:literal of $($name:ident)+;)+) => {
        #[expect(non_upper_case_globals, reason = "each is named after its function")]
        mod next {
            $($(pub static $name: super::Next = super::Next::new(concat!(stringify!($name), "\0"));)+)+
        }

        /// `dlsym` takes the loader's lock and clears `dlerror`, which the calls themselves must not.
        extern "C" fn find_all() {
            $($(next::$name.get();)+)+
            // SAFETY: it takes no arguments. It forgets the calls that this C library lacks.
            unsafe { libc::dlerror() };
        }

        $($(
            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize) -> isize {
                // SAFETY: the contract covers the arguments.
                unsafe { forward(&next::$name, [a, b, c, d, e], $index) }
            }
        )+)+
    };
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = find_all;

redirect! {
    argument 0 of
        open open64 __open_2 __open64_2 fopen fopen64 opendir scandir scandir64 stat stat64 lstat
        lstat64 access eaccess euidaccess readlink __readlink_chk realpath __realpath_chk
        canonicalize_file_name chdir getxattr lgetxattr listxattr llistxattr;
    argument 1 of
        openat openat64 __openat_2 __openat64_2 fstatat fstatat64 statx faccessat readlinkat
        __xstat __xstat64 __lxstat __lxstat64;
    argument 2 of
        __fxstatat __fxstatat64;
}

/// The definition of a function that ours hides.
pub struct Next {
    /// It ends in a NUL.
    name: &'static str,
    found: AtomicPtr<c_void>,
}

impl Next {
    const fn new(name: &'static str) -> Self {
        Self { name, found: AtomicPtr::new(ptr::null_mut()) }
    }

    /// Other libraries' constructors may call before ours has run.
    fn get(&self) -> Option<Call> {
        let (name, mut found) = (self.name.as_ptr().cast(), self.found.load(Relaxed));
        // SAFETY: the strings end in a NUL, and the function that is found has the name's arguments.
        unsafe {
            // Before glibc 2.36, `dlsym` finds the old `realpath`, which does not allocate.
            if found.is_null() && self.name == "realpath\0" {
                found = libc::dlvsym(libc::RTLD_NEXT, name, c"GLIBC_2.3".as_ptr());
            }
            if found.is_null() {
                found = libc::dlsym(libc::RTLD_NEXT, name);
            }
            self.found.store(found, Relaxed);
            std::mem::transmute::<*mut c_void, Option<Call>>(found)
        }
    }
}

/// A thread may be cancelled in the call, so nothing here needs dropping.
unsafe fn forward(next: &Next, mut arguments: [usize; 5], path: usize) -> isize {
    let Some(call) = next.get() else { return minus_one_or_zero(Err(Errno::NOSYS)) as isize };
    let mut moved = [0_u8; 512];
    // SAFETY: the contract covers the arguments.
    unsafe {
        let given = from_token::<c_char>(arguments[path]);
        if !given.is_null()
            && let given = CStr::from_ptr(given).to_bytes()
            && sysfs::covers(given)
            && shielded(|| sysfs::locate(given, &mut moved)).is_ok()
        {
            arguments[path] = moved.as_ptr().expose_provenance();
        }
        let [a, b, c, d, e] = arguments;
        call(a, b, c, d, e)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ibv_get_sysfs_path() -> *const c_char {
    c"/sys".as_ptr()
}

/// Reads a line as a C string, and returns its length.
#[unsafe(no_mangle)]
unsafe extern "C" fn ibv_read_sysfs_file(
    folder: *const c_char,
    file: *const c_char,
    out: *mut u8,
    size: usize,
) -> c_int {
    // SAFETY: the contract covers `folder`, `file` and `out`.
    unsafe {
        let len = shielded(|| {
            let [folder, file] =
                [folder, file].map(|it| OsStr::from_bytes(CStr::from_ptr(it).to_bytes()));
            let text = std::fs::read(Path::new(folder).join(file)).map_err(|_| last_errno())?;
            let line = text.strip_suffix(b"\n").unwrap_or(&text);
            crate::require(line.len() < size, Errno::OVERFLOW)?;
            out.copy_from(line.as_ptr(), line.len());
            out.add(line.len()).write(0);
            Ok(line.len() as c_int)
        });
        len.unwrap_or_else(|errno| minus_one_or_zero(Err(errno)))
    }
}
