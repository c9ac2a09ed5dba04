//! The four shapes that every definition takes.

/// Structs of plain bytes, each with its size checked. The default value is all zeros.
macro_rules! layout {
    ($($(#[$doc:meta])+ pub struct $name:ident: $size:literal { $($fields:tt)* })+) => {$(
        $(#[$doc])+
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
        #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
        #[repr(C)]
        #[allow(missing_docs, reason = "a field is documented where its name is not enough")]
        pub struct $name { $($fields)* }

        const _: () = assert!(size_of::<$name>() == $size);

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }
    )+};
}

/// Enumerations that can hold any value of their integer.
macro_rules! open_enum {
    ($(
        $(#[$doc:meta])+
        pub enum $name:ident: $int:ty { $($(#[$note:meta])* $variant:ident = $value:expr,)+ }
    )+) => {$(
        $(#[$doc])+
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
        #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
        #[repr(transparent)]
        pub struct $name(pub $int);

        #[allow(missing_docs, reason = "a value is documented where its name is not enough")]
        impl $name {
            $($(#[$note])* pub const $variant: Self = Self($value);)+
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match *self {
                    $(Self::$variant => f.write_str(stringify!($variant)),)+
                    Self(other) => write!(f, "{}({other})", stringify!($name)),
                }
            }
        }
    )+};
}

/// Flag sets that can sit in a layout.
macro_rules! flags {
    ($(
        $(#[$doc:meta])+
        pub struct $name:ident: $int:ty { $($(#[doc = $note:literal])* $flag:ident = $value:expr,)+ }
    )+) => {$(
        $(#[$doc])+
        #[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
        #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
        #[repr(transparent)]
        pub struct $name($int);

        bitflags::bitflags! {
            impl $name: $int {
                $(
                    $(#[doc = $note])*
                    #[allow(missing_docs, reason = "a flag's name is often enough")]
                    const $flag = $value;
                )+
            }
        }

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                write!(f, "{}(", stringify!($name))?;
                bitflags::parser::to_writer(self, &mut *f)?;
                f.write_str(")")
            }
        }
    )+};
}

/// Modules that name the bits of a word: `A = 3` is a `u32` mask, and `B = 7:4` a `Field`.
macro_rules! fields {
    ($(
        $(#[$doc:meta])+
        pub mod $word:ident { $($(#[$note:meta])* $name:ident = $high:literal $(: $low:literal)?,)+ }
    )+) => {$(
        $(#[$doc])+
        #[allow(missing_docs, reason = "a field is documented where its name is not enough")]
        pub mod $word {
            $(fields!(@one $(#[$note])* $name $high $($low)?);)+
        }
    )+};
    (@one $(#[$note:meta])* $name:ident $bit:literal) => {
        $(#[$note])* pub const $name: u32 = 1 << $bit;
    };
    (@one $(#[$note:meta])* $name:ident $high:literal $low:literal) => {
        $(#[$note])* pub const $name: $crate::Field = $crate::Field::bits($high, $low);
    };
}
