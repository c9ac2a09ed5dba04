//! Declares items, and lists what a C compiler must agree with.

/// A constant expression in C, and the value that this crate takes it to have.
#[derive(Debug)]
pub struct Fact {
    pub expression: String,
    pub value: i64,
}

impl Fact {
    pub(crate) fn constant(name: &str, value: i64) -> Self {
        Self { expression: name.into(), value }
    }

    pub(crate) fn record<T>(c_type: &str) -> [Self; 2] {
        [
            Self::constant(&format!("sizeof({c_type})"), size_of::<T>() as i64),
            Self::constant(&format!("_Alignof({c_type})"), align_of::<T>() as i64),
        ]
    }

    pub(crate) fn field<T>(c_type: &str, name: &str, offset: usize) -> [Self; 2] {
        let name = name.trim_start_matches("r#");
        [
            Self::constant(&format!("offsetof({c_type}, {name})"), offset as i64),
            Self::constant(&format!("sizeof((({c_type} *)0)->{name})"), size_of::<T>() as i64),
        ]
    }
}

/// Declares a module's constants, by type, and then its structs and unions, and makes its `facts`.
///
/// A type that has no name in C says whose member it is: `struct name in "struct outer" => "a.b"`.
macro_rules! declare {
    (
        constants { $($int:ty { $($constant:ident = $value:expr,)+ })* }
        records { $(
            $(#[$meta:meta])*
            $kind:ident $name:ident $(in $outer:literal => $member:literal)? {
                $($(#[$field_meta:meta])* $field:ident: $type:ty,)+
            }
        )* }
    ) => {
        $($(pub const $constant: $int = $value;)+)*

        $(
            $(#[$meta])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub $kind $name {
                $($(#[$field_meta])* pub $field: $type,)+
            }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: fields are integers, raw pointers, optional functions, and records of those.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        pub(crate) fn facts() -> Vec<$crate::Fact> {
            use $crate::Fact;
            let mut facts = vec![$($(Fact::constant(stringify!($constant), $constant.into()),)+)*];
            $(
                let c_type = [
                    $(concat!("__typeof__(((", $outer, " *)0)->", $member, ")"),)?
                    concat!(stringify!($kind), " ", stringify!($name)),
                ][0];
                facts.extend(Fact::record::<$name>(c_type));
                $(
                    let offset = std::mem::offset_of!($name, $field);
                    facts.extend(Fact::field::<$type>(c_type, stringify!($field), offset));
                )+
            )*
            facts
        }
    };
}
