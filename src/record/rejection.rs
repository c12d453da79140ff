/// Why a message cannot be stored, however often it is tried.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{}: {detail}", reason.as_str())]
pub struct Rejection {
    pub reason: Reason,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    Malformed,
    Invalid,
    TooLarge,
    Refused,
}

impl Reason {
    pub const ALL: [Self; 4] = [
        Self::Malformed,
        Self::Invalid,
        Self::TooLarge,
        Self::Refused,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Malformed => "malformed",
            Self::Invalid => "invalid",
            Self::TooLarge => "too_large",
            Self::Refused => "refused",
        }
    }

    pub fn because(self, detail: impl Into<String>) -> Rejection {
        Rejection {
            reason: self,
            detail: detail.into(),
        }
    }
}

impl Rejection {
    /// Names the record of an array that is at fault.
    pub fn at_index(self, index: usize) -> Self {
        let detail = format!("record at index {index}: {}", self.detail);
        Self { detail, ..self }
    }
}
