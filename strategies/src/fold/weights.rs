//! The fitted weights of `fold`. `scripts/fit_fold.py` writes this file.

/// The weight of each sign in `need.rs`, for names and for lines.
#[rustfmt::skip]
#[allow(clippy::approx_constant)]
pub(super) const WEIGHTS: [[f32; 2]; 39] = [
    [-3.50, -3.26], // constant
    [0.19, 0.40],   // times in calls
    [-0.18, 0.40],  // lately in a call
    [-0.35, -0.51], // times in results
    [-0.07, 0.46],  // lately in a result
    [0.78, 0.59],   // lately in prose
    [0.00, 0.00],   // said by the user
    [1.04, 0.38],   // in any call
    [0.84, 0.46],   // first in a call
    [0.49, 0.39],   // passages
    [-0.33, -0.54], // age
    [-0.36, -0.47], // size of the part
    [-0.25, 1.05],  // last in a call
    [-0.33, -0.29], // last in prose
    [-0.20, -0.01], // beside an error
    [0.29, 0.31],   // relevance of the passage
    [0.31, 0.35],   // relevance around it
    [-0.44, -0.71], // relevance of the part
    [-1.04, -1.67], // replaced by an edit
    [-0.17, -0.44], // written by an edit
    [0.00, -0.04],  // in the open request
    [0.09, -1.19],  // in a command's output
    [-0.70, 0.04],  // in a file
    [1.05, 0.42],   // file touched lately
    [-1.10, -0.65], // file edited lately
    [0.24, 0.61],   // file spoken of lately
    [0.13, 0.31],   // file named lately
    [-0.15, -0.09], // reads of the file
    [0.10, -0.05],  // edits of the file
    [-0.12, 0.32],  // read and not yet edited
    [0.14, 0.10],   // size of the view
    [0.11, 0.16],   // top of the view
    [-0.32, 0.78],  // lines that calls have quoted nearby
    [-0.16, -0.46], // length
    [-2.01, -0.43], // digits
    [0.00, -1.29],  // spaces
    [0.37, 0.56],   // a slash
    [0.17, 0.00],   // a file's name
    [0.00, -0.08],  // opens a block
];
